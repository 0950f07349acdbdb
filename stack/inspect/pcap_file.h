/* A pcap file that a process writes about itself. */
#ifndef TILLITE_INSPECT_PCAP_FILE_H
#define TILLITE_INSPECT_PCAP_FILE_H

#include <limits.h>
#include <pcap/pcap.h>
#include <tillite/base.h>

struct pcap_file {
	pcap_dumper_t *dumper;
	char *buffer;
	char path[PATH_MAX];
};

/* Create FOLDER/STEM.pcap, or STEM-2.pcap and so on, for the owner's eyes alone. Makes the folder too. */
int pcap_file_create(struct pcap_file *file, const char *folder, const char *stem, int snap_length);
void pcap_file_add(struct pcap_file *file, uint64_t time_ns, const uint8_t *data, uint32_t kept, uint32_t length);
int pcap_file_flush(struct pcap_file *file);
void pcap_file_close(struct pcap_file *file);

#endif

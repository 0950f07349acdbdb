#ifndef TILLITE_COMMAND_TRIM_H
#define TILLITE_COMMAND_TRIM_H

/*
 * A process killed in the middle of a write leaves half a frame at the end of its capture. Cut that off the files in
 * @p folder that the pcap setting wrote for processes that have ended.
 */
void trim_pcap_folder(const char *folder);

#endif

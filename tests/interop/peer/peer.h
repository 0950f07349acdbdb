/* What the scenarios need of an RDMA stack: one connection at a time. Any surprise ends the program with a message. */
#ifndef INTEROP_PEER_H
#define INTEROP_PEER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition, ...)                                                                                        \
	do {                                                                                                           \
		if (!(condition)) {                                                                                    \
			printf("FAILED: " __VA_ARGS__);                                                                \
			printf(" (%s:%d)\n", __FILE__, __LINE__);                                                      \
			exit(EXIT_FAILURE);                                                                            \
		}                                                                                                      \
	} while (0)

enum {
	REQUEST_DATA = 56,
	ACCEPT_DATA = 196,
	REJECT_DATA = 148,
	SEND_DEPTH = 8,
	RECEIVE_DEPTH = 256
};

/* The numbers of libibverbs. */
enum status {
	SUCCESS = 0,
	LOCAL_LENGTH = 1,
	FLUSHED = 5,
	REMOTE_INVALID = 9,
	REMOTE_ACCESS = 10,
	REMOTE_OPERATION = 11,
	RNR_EXCEEDED = 13
};
enum opcode {
	WRITE,
	WRITE_IMM,
	SEND,
	SEND_IMM,
	READ,
	COMPARE_SWAP,
	FETCH_ADD
};

struct work {
	uint64_t id;
	enum opcode opcode;
	uint8_t *local;
	uint32_t length;
	uint64_t remote;
	uint32_t rkey;
	uint32_t immediate;
	uint64_t compare_add;
	uint64_t swap;
};

struct completion {
	uint64_t id;
	enum status status;
	uint32_t length;
	bool has_immediate;
	uint32_t immediate;
};

struct terms {
	const void *private_data; /* The whole field. */
	uint32_t path_mtu;        /* Linux takes it from its interface. */
	uint8_t read_depth;       /* Served and issued. */
	bool impatient;           /* The peer is to give up after one RNR retry. */
};

void peer_open(void);
void peer_close(void);
void peer_listen(const char *address, uint16_t service);
void peer_await_request(uint8_t private_data[REQUEST_DATA]);
void peer_aim(const char *address, uint16_t service);
/* After a request, or aiming: make the queue pair and register the one region. Returns its remote key. */
uint32_t peer_prepare(uint8_t *memory, size_t size);
/* Returns 0, or the reason for rejection. */
unsigned peer_connect(const struct terms *terms, uint8_t private_data[ACCEPT_DATA]);
void peer_accept(const struct terms *terms);
void peer_reject(const uint8_t private_data[REJECT_DATA]);
uint32_t peer_path_mtu(void);

void peer_post_send(const struct work *work);
void peer_post_recv(uint64_t id, uint8_t *buffer, uint32_t length);
struct completion peer_await_completion(void);
void peer_serve_for(unsigned milliseconds);

void peer_disconnect(void);
/* Afterwards the queue pair is flushed. */
void peer_await_disconnection(void);
/* Does nothing without a connection. */
void peer_release(void);
/* Forget the connection, and leave it open. */
void peer_leak(void);

#endif

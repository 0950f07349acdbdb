/* Every counter, as X(name, meaning). Where mlx5 has a counter of the same meaning, this is its name. */
#ifndef TIL_CORE_COUNTER_LIST_H
#define TIL_CORE_COUNTER_LIST_H

#include <stdint.h>

/* clang-format off */
#define TIL_QP_COUNTERS(X) \
	X(rx_packets, "Packets that reached a queue pair") \
	X(rx_bytes, "Payload bytes that reached a queue pair") \
	X(tx_packets, "Packets that a queue pair sent") \
	X(tx_bytes, "Payload bytes that a queue pair sent") \
	X(rx_write_requests, "RDMA WRITEs received") \
	X(rx_read_requests, "RDMA READs received") \
	X(rx_atomic_requests, "Atomic operations received") \
	X(tx_acks, "Acknowledgements sent") \
	X(roce_adp_retrans, "Request packets sent again") \
	X(tx_zero_copy_bytes, "Payload bytes sent without a copy") \
	X(tx_crc_reused_bytes, "Payload bytes sent without being read, as their CRC was known") \
	X(local_ack_timeout_err, "Expiries of the acknowledgement timer") \
	X(tail_loss_probes, "Probes sent for a packet that may be lost") \
	X(packet_seq_err, "Sequence NAKs received") \
	X(implied_nak_seq_err, "Responses that showed an earlier READ or atomic response to be lost") \
	X(rnr_nak_retry_err, "RNR NAKs received") \
	X(out_of_sequence, "Requests that arrived ahead of the expected one") \
	X(out_of_sequence_held, "Packets held until a gap was filled") \
	X(duplicate_request, "Requests that had been executed before") \
	X(out_of_buffer, "Messages that found no receive posted") \
	X(req_cqe_error, "Send completions with an error") \
	X(req_cqe_flush_error, "Send completions that were flushed") \
	X(req_remote_invalid_request, "Invalid-request NAKs received") \
	X(req_remote_access_errors, "Remote-access NAKs received") \
	X(req_transport_retries_exceeded, "Connections that failed for want of an answer") \
	X(req_rnr_retries_exceeded, "Connections that failed for want of a receive at the peer") \
	X(resp_cqe_error, "Receive completions with an error") \
	X(resp_cqe_flush_error, "Receive completions that were flushed") \
	X(resp_local_length_error, "Messages longer than their receive") \
	X(resp_remote_access_errors, "Requests refused for their key, range or rights") \
	X(np_ecn_marked_roce_packets, "Packets that arrived with a congestion mark") \
	X(np_cnp_sent, "Congestion notifications sent") \
	X(rp_cnp_handled, "Congestion notifications obeyed") \
	X(link_changes, "Moves of a connection to another link") \
	X(drop_stale_response, "Dropped: a response to nothing that is outstanding") \
	X(drop_old_duplicate, "Dropped: a repeated READ or atomic that is no longer remembered") \
	X(drop_no_resources, "Dropped: a READ or atomic while too many waited for their responses to leave") \
	X(drop_hold_budget, "Dropped: out of order, with no room to hold it")

#define TIL_LINK_COUNTERS(X) \
	X(port_rcv_packets, "Frames received") \
	X(port_rcv_bytes, "Bytes received") \
	X(port_xmit_packets, "Frames sent") \
	X(port_xmit_bytes, "Bytes sent") \
	X(strays, "Frames that belong to another lcore") \
	X(rx_icrc_encapsulated, "Dropped: wrong ICRC") \
	X(drop_link_down, "Dropped: the link is down") \
	X(drop_truncated, "Dropped: shorter than its headers say") \
	X(drop_wrong_vlan, "Dropped: another VLAN") \
	X(drop_wrong_address, "Dropped: for another address") \
	X(drop_ip_header, "Dropped: a wrong IP checksum, IP options or a fragment") \
	X(drop_bad_length, "Dropped: lengths that disagree with each other or with the opcode") \
	X(drop_bad_version, "Dropped: an unknown transport version") \
	X(drop_bad_pkey, "Dropped: another partition") \
	X(drop_bad_opcode, "Dropped: an opcode of no service that the queue pair offers") \
	X(drop_bad_qkey, "Dropped: a datagram with the wrong Q_Key") \
	X(drop_unknown_qp, "Dropped: no such queue pair") \
	X(drop_qp_state, "Dropped: the queue pair is not ready, or has failed") \
	X(drop_wrong_peer, "Dropped: not from the connection's peer") \
	X(drop_control_queue_full, "Not sent: too many control frames were waiting") \
	X(neighbour_requests, "ARP requests and neighbour solicitations sent") \
	X(address_conflicts, "Frames in which another machine claimed this address") \
	X(echo_replies, "Echo requests answered") \
	X(icmp_errors, "ICMP errors received about this endpoint's packets") \
	X(drop_bad_neighbour_message, "Dropped: a malformed ARP or neighbour discovery message") \
	X(drop_bad_icmp, "Dropped: an ICMP message that is too short, too long or fails its checksum") \
	X(drop_other_protocol, "Dropped: a protocol or UDP port that is not served")

#define TIL_STACK_COUNTERS(X) \
	X(cm_established, "Connections established") \
	X(cm_retries, "Connection messages sent again for want of an answer") \
	X(cm_duplicates, "Connection messages received again") \
	X(cm_rejects_sent, "Connections refused") \
	X(cm_stale_connections, "Connections ended because the peer used their queue pair anew") \
	X(drop_cm_unsupported, "Dropped: a management datagram of another class, version or kind") \
	X(drop_cm_unexpected, "Dropped: a connection message for no connection, or at the wrong time") \
	X(drop_cm_no_route, "Dropped: a connection request from an address with no route back") \
	X(drop_cm_backlog, "Dropped: a connection request while too many were unfinished") \
	X(drop_no_neighbour, "Not sent: a datagram whose next hop is unknown")
/* clang-format on */

#define TIL_COUNTER_MEMBER(name, meaning) uint64_t name;

struct til_qp_counters {
	TIL_QP_COUNTERS(TIL_COUNTER_MEMBER)
};

struct til_link_counters {
	TIL_LINK_COUNTERS(TIL_COUNTER_MEMBER)
};

struct til_stack_counters {
	TIL_STACK_COUNTERS(TIL_COUNTER_MEMBER)
};

#endif

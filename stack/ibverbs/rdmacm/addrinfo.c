/*
 * rdma_getaddrinfo(). The real one refuses to work on a host without the kernel's rdma_cm. Each address is an
 * allocation of its own, because the real rdma_freeaddrinfo() frees the result.
 */
#include "rdmacm.h"

#include <netdb.h>
#include <stdlib.h>

static int copy(struct sockaddr **to, socklen_t *to_size, const struct sockaddr *from, socklen_t size)
{
	if (!(*to = malloc(size)))
		return -1;
	memcpy(*to, from, size);
	*to_size = size;
	return 0;
}

static int look_up(struct rdma_addrinfo *info, const char *node, const char *service)
{
	struct addrinfo *found;
	struct addrinfo hints = {
	        .ai_flags = (info->ai_flags & RAI_PASSIVE ? AI_PASSIVE : 0) |
	                    (info->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
	        .ai_family = info->ai_family,
	        .ai_socktype = info->ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM,
	};
	int error = getaddrinfo(node, service, &hints, &found);

	if (error)
		return error;
	info->ai_family = found->ai_family;
	if (info->ai_flags & RAI_PASSIVE)
		error = copy(&info->ai_src_addr, &info->ai_src_len, found->ai_addr, found->ai_addrlen);
	else
		error = copy(&info->ai_dst_addr, &info->ai_dst_len, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return error;
}

static int fill(struct rdma_addrinfo *info, const char *node, const char *service, const struct rdma_addrinfo *hints)
{
	bool is_datagram = hints->ai_qp_type ? hints->ai_qp_type == IBV_QPT_UD : hints->ai_port_space == RDMA_PS_UDP;
	int error = 0;

	info->ai_flags = hints->ai_flags;
	info->ai_family = hints->ai_family;
	info->ai_qp_type = is_datagram ? IBV_QPT_UD : IBV_QPT_RC;
	info->ai_port_space = is_datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
	if (hints->ai_qp_type)
		info->ai_qp_type = hints->ai_qp_type;
	if (hints->ai_port_space)
		info->ai_port_space = hints->ai_port_space;
	if (node || service)
		error = look_up(info, node, service);
	else if (hints->ai_dst_len)
		error = copy(&info->ai_dst_addr, &info->ai_dst_len, hints->ai_dst_addr, hints->ai_dst_len);
	if (!error && !info->ai_src_len && hints->ai_src_len)
		error = copy(&info->ai_src_addr, &info->ai_src_len, hints->ai_src_addr, hints->ai_src_len);
	return error;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
                     struct rdma_addrinfo **result)
{
	if (!node && !service && !hints)
		return cma_result(EINVAL);

	struct rdma_addrinfo *info = calloc(1, sizeof(*info));
	int error = info ? fill(info, node, service, hints ? hints : &(struct rdma_addrinfo){0}) : -1;

	if (!error) {
		*result = info;
	} else if (info) {
		free(info->ai_dst_addr); /* The source comes last, so it is never there after a failure. */
		free(info);
	}
	return error;
}

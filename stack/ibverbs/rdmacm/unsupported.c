/* Calls that take an id, which the real library must not be given, for what tillite0 does not offer. */
#include "rdmacm.h"

#include <rdma/rsocket.h>

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *group, void *context)
{
	(void)id, (void)group, (void)context;
	return cma_result(EOPNOTSUPP);
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *attributes, void *context)
{
	(void)id, (void)attributes, (void)context;
	return cma_result(EOPNOTSUPP);
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *group)
{
	(void)id, (void)group;
	return cma_result(EOPNOTSUPP);
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	(void)id, (void)ece;
	return cma_result(EOPNOTSUPP);
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	(void)id, (void)ece;
	return cma_result(EOPNOTSUPP);
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t size)
{
	(void)id, (void)private_data, (void)size;
	return cma_result(EOPNOTSUPP);
}

/* rsockets reach into the real library's own ids. */
int rsocket(int domain, int type, int protocol)
{
	(void)domain, (void)type, (void)protocol;
	return cma_result(EOPNOTSUPP);
}

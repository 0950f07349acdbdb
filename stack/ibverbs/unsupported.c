/* What tillite0 does not offer. The system's functions would take its objects for their own, and crash. */
#include "layer.h"

#include <sys/stat.h>

static int unsupported(void)
{
	return errno = EOPNOTSUPP;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return is_foreign(qp->context) ? SYSTEM(ibv_attach_mcast)(qp, gid, lid) : unsupported();
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return is_foreign(qp->context) ? SYSTEM(ibv_detach_mcast)(qp, gid, lid) : unsupported();
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return is_foreign(qp->context) ? SYSTEM(ibv_query_ece)(qp, ece) : unsupported();
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return is_foreign(qp->context) ? SYSTEM(ibv_set_ece)(qp, ece) : unsupported();
}

int ibv_resolve_eth_l2_from_gid(struct ibv_context *context, struct ibv_ah_attr *attributes,
                                uint8_t mac[ETHERNET_LL_SIZE], uint16_t *vlan)
{
	return is_foreign(context) ? SYSTEM(ibv_resolve_eth_l2_from_gid)(context, attributes, mac, vlan)
	                           : -unsupported();
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	return is_foreign(pd->context) ? SYSTEM(ibv_reg_dmabuf_mr)(pd, offset, length, iova, fd, access)
	                               : refuse(EOPNOTSUPP);
}

/* Only a real device's command descriptor is a device node. */
struct ibv_context *ibv_import_device(int command_fd)
{
	struct stat file;

	return fstat(command_fd, &file) || S_ISCHR(file.st_mode) ? SYSTEM(ibv_import_device)(command_fd)
	                                                         : refuse(EOPNOTSUPP);
}

struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t handle)
{
	return is_foreign(context) ? SYSTEM(ibv_import_pd)(context, handle) : refuse(EOPNOTSUPP);
}

struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t handle)
{
	return is_foreign(pd->context) ? SYSTEM(ibv_import_mr)(pd, handle) : refuse(EOPNOTSUPP);
}

struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t handle)
{
	return is_foreign(context) ? SYSTEM(ibv_import_dm)(context, handle) : refuse(EOPNOTSUPP);
}

void ibv_unimport_pd(struct ibv_pd *pd)
{
	if (is_foreign(pd->context))
		SYSTEM(ibv_unimport_pd)(pd);
}

void ibv_unimport_mr(struct ibv_mr *mr)
{
	if (is_foreign(mr->context))
		SYSTEM(ibv_unimport_mr)(mr);
}

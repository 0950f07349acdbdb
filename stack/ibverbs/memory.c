/* Protection domains and memory regions. */
#include "layer.h"

#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
	REMOTE_CHANGES = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
	RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | REMOTE_CHANGES,
	/* Hints, and the right to bind memory windows, of which there are none. */
	IGNORED_ACCESS = IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE,
};

struct mr {
	struct ibv_mr ibv;
	struct til_ibv_endpoint *endpoint;
	struct til_mr *til;
	unsigned access;
};

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	if (is_foreign(context))
		return SYSTEM(ibv_alloc_pd)(context);
	struct til_ibv_endpoint *endpoint = til_ibv_endpoint();
	struct pd *pd = endpoint ? malloc(sizeof(*pd)) : NULL;

	if (!pd)
		return NULL;
	*pd = (struct pd){{context}, endpoint};
	til_ibv_lock(endpoint);
	int error = to_errno(til_pd_create(endpoint->stack, &pd->til));

	endpoint_leave(endpoint);
	if (!error)
		return &pd->ibv;
	free(pd);
	return refuse(error);
}

int ibv_dealloc_pd(struct ibv_pd *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_dealloc_pd)(ibv);
	struct pd *pd = (struct pd *)ibv;

	til_ibv_lock(pd->endpoint);
	int error = to_errno(til_pd_destroy(pd->til));

	endpoint_leave(pd->endpoint);
	if (!error)
		free(pd);
	return error;
}

/* Pinning would refuse memory that is unmapped or read-only, and would spare the data path its page faults. */
static bool fault_in(void *address, size_t length, bool writable)
{
	size_t offset = (uintptr_t)address % (size_t)getpagesize();
	int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;

	if (length > SIZE_MAX - offset)
		return false;
	if (!length || !madvise((char *)address - offset, offset + length, advice))
		return true;
	/* Before Linux 5.14 even an empty range is refused, and only the mapping can be checked. */
	return madvise(NULL, 0, advice) && !msync((char *)address - offset, offset + length, MS_ASYNC);
}

/* Register @mr, or change it if it is registered already. Returns 0 or an errno. */
static int set_region(struct mr *mr, struct ibv_pd *ibv_pd, void *address, size_t length, unsigned access)
{
	struct pd *pd = (struct pd *)ibv_pd;
	/* Ordered even if the program allows otherwise: perftest does, and yet spins on the last byte. */
	unsigned rights = (access & RIGHTS) | TIL_ACCESS_ORDERED;

	if (access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND))
		return EOPNOTSUPP;
	if (access & ~(unsigned)(RIGHTS | IGNORED_ACCESS) ||
	    (access & REMOTE_CHANGES && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return EINVAL;
	if (!fault_in(address, length, access & IBV_ACCESS_LOCAL_WRITE))
		return EFAULT;
	til_ibv_lock(pd->endpoint);
	int error = to_errno(mr->til ? til_mr_reregister(mr->til, pd->til, address, length, rights)
	                             : til_mr_register(pd->til, address, length, rights, &mr->til));

	endpoint_leave(pd->endpoint);
	if (error)
		return error;
	mr->ibv =
	        (struct ibv_mr){ibv_pd->context, ibv_pd, address, length, mr->til->lkey, mr->til->lkey, mr->til->rkey};
	mr->endpoint = pd->endpoint;
	mr->access = access;
	return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	if (is_foreign(pd->context))
		return SYSTEM(ibv_reg_mr_iova2)(pd, address, length, iova, access);
	if (iova != (uintptr_t)address)
		return refuse(EOPNOTSUPP);
	struct mr *mr = calloc(1, sizeof(*mr));
	int error = mr ? set_region(mr, pd, address, length, access) : ENOMEM;

	if (!error)
		return &mr->ibv;
	free(mr);
	return refuse(error);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, iova, (unsigned)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

int ibv_rereg_mr(struct ibv_mr *ibv, int flags, struct ibv_pd *pd, void *address, size_t length, int access)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_rereg_mr)(ibv, flags, pd, address, length, access);
	struct mr *mr = (struct mr *)ibv;
	bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
	int error = EINVAL;

	if (!(flags & IBV_REREG_MR_CHANGE_PD))
		pd = ibv->pd;
	if (!(flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) && pd && !is_foreign(pd->context) &&
	    (!moves || (address && length)))
		error = set_region(mr, pd, moves ? address : ibv->addr, moves ? length : ibv->length,
		                   flags & IBV_REREG_MR_CHANGE_ACCESS ? (unsigned)access : mr->access);
	if (error)
		errno = error;
	return error ? IBV_REREG_MR_ERR_INPUT : 0;
}

int ibv_dereg_mr(struct ibv_mr *ibv)
{
	if (is_foreign(ibv->context))
		return SYSTEM(ibv_dereg_mr)(ibv);
	struct mr *mr = (struct mr *)ibv;

	til_ibv_lock(mr->endpoint);
	til_mr_deregister(mr->til);
	endpoint_leave(mr->endpoint);
	free(mr);
	return 0;
}

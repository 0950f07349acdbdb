/* The public calls on registered memory. */
#include "node/node.h"

int til_ps_register(struct til_ps *ps, void *address, size_t bytes, unsigned flags, int dmabuf_fd)
{
	int status = ps_node_check(ps, PS_CLIENT_ROLES);
	struct ps_transport *network;

	if (status)
		return status;
	if (!address || !bytes || flags & ~(unsigned)TIL_PS_DEVICE_MEMORY)
		return til_fail(-EINVAL, "the buffer to register is NULL or empty, or a flag is unknown");
	network = ps->loops->network;
	til_progress_lock(ps->loops->progress);
	status = network->ops->register_memory(network, address, bytes, flags, dmabuf_fd);
	if (!status && flags & TIL_PS_DEVICE_MEMORY) {
		status = ps_worker_add_device_memory(ps->loops->worker, address, bytes);
		if (status)
			network->ops->unregister_memory(network, address);
	}
	til_progress_unlock(ps->loops->progress);
	/* Registering with the NIC is optional: if it fails, the buffer is still sent, by copying. */
	if (!status && ps->endpoint.register_memory && !flags && ps->endpoint.register_memory(ps, address, bytes))
		til_log(TIL_LOG_INFO, "a registered buffer will be copied: %s", til_last_error());
	return status;
}

int til_ps_unregister(struct til_ps *ps, void *address)
{
	int status = ps_node_check(ps, PS_CLIENT_ROLES);

	if (status)
		return status;
	if (ps->endpoint.deregister_memory)
		ps->endpoint.deregister_memory(ps, address);
	til_progress_lock(ps->loops->progress);
	status = ps->loops->network->ops->unregister_memory(ps->loops->network, address);
	if (!status)
		ps_worker_remove_device_memory(ps->loops->worker, address);
	til_progress_unlock(ps->loops->progress);
	return status;
}

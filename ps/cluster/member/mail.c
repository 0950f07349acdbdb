/* Mail, which the scheduler passes from node to node. */
#include "cluster/member/internal.h"

#include <errno.h>

void ps_mail_deliver(struct ps_member *member, const struct ps_message *message)
{
	pthread_mutex_lock(&member->mail_lock);
	if (member->mail_handler)
		PS_CALL_BACK(member, member->mail_handler(member->mail_context, message->body, message->bytes));
	else
		ps_message_put(&member->early_mail, message);
	bool lost = member->early_mail.broken;

	pthread_mutex_unlock(&member->mail_lock);
	if (lost)
		ps_member_fail(member, "no memory for mail that has no handler yet", false);
}

void ps_member_on_mail(struct ps_member *member, til_ps_mail_fn *handler, void *context)
{
	struct ps_message message;

	pthread_mutex_lock(&member->mail_lock);
	struct ps_bytes early = member->early_mail;

	member->mail_handler = handler;
	member->mail_context = context;
	member->early_mail = (struct ps_bytes){0};
	/* The handler is read anew for each message, because it may replace itself. */
	while (ps_message_peek(&early, PS_MAX_MAIL, &message) > 0) {
		if (member->mail_handler)
			PS_CALL_BACK(member, member->mail_handler(member->mail_context, message.body, message.bytes));
		else
			ps_message_put(&member->early_mail, &message);
		ps_bytes_consume(&early, PS_HEADER_BYTES + message.bytes);
	}
	pthread_mutex_unlock(&member->mail_lock);
	ps_bytes_free(&early);
}

int ps_member_mail(struct ps_member *member, enum til_ps_role role, int rank, const void *data, size_t bytes)
{
	if (!ps_member_is_node(member, role, rank))
		return til_fail(-EINVAL, "the job has no node of role %d and rank %d", role, rank);
	if (bytes > PS_MAX_MAIL)
		return til_fail(-EMSGSIZE, "mail of %zu bytes is over the limit of 1 GiB; use a call or a table",
		                bytes);
	struct ps_message mail = {.type = PS_MAIL, .role = role, .rank = (uint32_t)rank, .body = data, .bytes = bytes};

	pthread_mutex_lock(&member->lock);
	if (member->rejoin.phase == PS_IN_SESSION)
		ps_control_send_locked(member, &mail);
	else
		ps_message_put(&member->rejoin.mail, &mail);
	pthread_mutex_unlock(&member->lock);
	return ps_member_status(member);
}

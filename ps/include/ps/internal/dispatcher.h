/** @file Hands what arrives to the mailbox of the object that it is for. */
#ifndef PS_INTERNAL_DISPATCHER_H_
#define PS_INTERNAL_DISPATCHER_H_

#include <ps/internal/mailed_calls.h>

namespace til_lite
{

struct Address {
	bool joint_worker; /**< The worker half of a joint process has addresses of its own. */
	int instance;
	int app;
	int customer;

	bool operator<(const Address &other) const
	{
		return std::tie(joint_worker, instance, app, customer) <
		       std::tie(other.joint_worker, other.instance, other.app, other.customer);
	}
};

class Dispatcher
{
public:
	using AnswerHandler = std::function<void(const Message &)>;

	std::shared_ptr<Mailbox> MailboxAt(const Address &address)
	{
		Lock lock(mutex_);
		std::shared_ptr<Mailbox> &mailbox = mailboxes_[address];

		if (!mailbox) {
			mailbox = std::make_shared<Mailbox>();
			if (closing_)
				mailbox->Close();
		}
		return mailbox;
	}
	/** @p handler must not block. */
	void OnAnswer(const Address &address, AnswerHandler handler)
	{
		Lock lock(mutex_);
		answer_handlers_[address] = std::move(handler);
	}
	void CountServer(int change)
	{
		servers_ += change;
	}

	int Connect(til_ps *ps, unsigned roles)
	{
		ps_ = ps;
		joint_ = roles == kJoint;
		til_ps_on_mail(ps, OnMail, this);
		return roles & TIL_PS_SERVER ? til_ps_handle(ps, kService, TIL_PS_ON_THREAD, OnCall, this) : 0;
	}
	void Drain()
	{
		for (const auto &entry : Snapshot(false))
			entry.second->Drain();
	}
	void Close()
	{
		for (const auto &entry : Snapshot(true))
			entry.second->Close();
	}
	/** The next start begins with no objects, even if the program never destroys the old ones. */
	void Reset()
	{
		Lock lock(mutex_);

		mailboxes_.clear();
		answer_handlers_.clear();
		latest_.reset();
		closing_ = latest_is_unserved_ = false;
	}

	MailedCalls mailed_calls;

private:
	std::map<Address, std::shared_ptr<Mailbox>> Snapshot(bool closing)
	{
		Lock lock(mutex_);

		closing_ |= closing;
		return mailboxes_;
	}

	Address DestinationOf(const Envelope &envelope) const
	{
		bool at_worker = envelope.to_role == TIL_PS_WORKER;
		int customer = at_worker || envelope.kind == kAnswer ? envelope.customer : envelope.app;

		return {joint_ && at_worker, envelope.to_instance, envelope.app, customer};
	}

	static void OnMail(void *context, const void *data, size_t bytes) noexcept
	{
		auto *self = static_cast<Dispatcher *>(context);
		Message message = {};

		if (bytes < sizeof(Envelope))
			return;
		std::memcpy(&message.envelope, data, sizeof(Envelope));
		message.body.assign(static_cast<const char *>(data) + sizeof(Envelope), bytes - sizeof(Envelope));

		Address address = self->DestinationOf(message.envelope);

		if (message.envelope.kind == kReply) {
			self->mailed_calls.OnReply(message);
		} else if (message.envelope.kind != kAnswer) {
			self->MailboxAt(address)->Deliver(std::move(message));
		} else {
			Lock lock(self->mutex_);

			if (const AnswerHandler &handler = self->answer_handlers_[address])
				handler(message);
		}
	}

	static void OnCall(void *context, til_ps_incoming *call) noexcept
	{
		auto *self = static_cast<Dispatcher *>(context);
		const til_ps_part &head = call->message.parts[kHead];
		Message message = {};

		if (head.bytes == sizeof(Envelope))
			std::memcpy(&message.envelope, head.data, sizeof(Envelope));
		if (message.envelope.kind < kPush || message.envelope.kind > kCommand) {
			til_ps_refuse(call, "this service takes only the requests of ps/ps.h");
			self->HandOffLatest();
			return;
		}
		message.call = call;
		if (message.envelope.kind == kCommand)
			message.body = BodyOf(call->message);
		self->Serve(std::move(message));
	}

	/** A process's only KVServer may block the library's handler thread; several must not block each other. */
	void Serve(Message &&message)
	{
		Address address = DestinationOf(message.envelope);

		if (!latest_ || address < latest_address_ || latest_address_ < address) {
			HandOffLatest();
			latest_ = MailboxAt(address);
			latest_address_ = address;
		}
		if (servers_ == 1)
			latest_is_unserved_ = latest_->DeliverAndServe(std::move(message), ps_);
		else
			latest_->Deliver(std::move(message));
	}
	void HandOffLatest()
	{
		if (latest_is_unserved_)
			latest_->ServeOnOwnThread();
		latest_is_unserved_ = false;
	}

	std::mutex mutex_;
	std::map<Address, std::shared_ptr<Mailbox>> mailboxes_;
	std::map<Address, AnswerHandler> answer_handlers_;
	std::atomic<int> servers_{0};
	til_ps *ps_ = nullptr;
	bool joint_ = false;
	bool closing_ = false;
	// The handler thread's own: where its latest call went.
	std::shared_ptr<Mailbox> latest_;
	Address latest_address_ = {};
	bool latest_is_unserved_ = false;
};

} // namespace til_lite

#endif

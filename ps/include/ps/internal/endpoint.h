/** @file What every SimpleApp is made of: an address, a mailbox and the requests that it has open. */
#ifndef PS_INTERNAL_ENDPOINT_H_
#define PS_INTERNAL_ENDPOINT_H_

#include <ps/internal/postoffice.h>
#include <ps/internal/requests.h>

namespace til_lite
{

/** It owns its open requests, and outlives its object for as long as it has any. */
class Endpoint : public std::enable_shared_from_this<Endpoint>
{
public:
	using AnswerHandler = std::function<void(const Message &)>;

	Endpoint(int app, int customer, ps::Postoffice *office) : office_(office)
	{
		bool joint_worker = session().roles() == kJoint && office->role_ == TIL_PS_WORKER;

		address_ = {joint_worker, office->instance_, app, customer};
		mailbox = session().dispatcher.MailboxAt(address_);
	}
	void Open(Mailbox::Handler default_on_command)
	{
		std::shared_ptr<Endpoint> self = shared_from_this();

		CHECK(mailbox->Attach(std::move(default_on_command)))
		        << "App " << address_.app << " already has a customer " << address_.customer << '.';
		session().dispatcher.OnAnswer(address_, [self](const Message &answer) { self->PostAnswer(answer); });
	}
	void Close()
	{
		AnswerHandler handler;
		Lock lock(mutex);

		closed = true;
		handler.swap(on_answer_);
		if (!open_.empty())
			self_ = shared_from_this();
		lock.unlock();
		mailbox->Detach();
	}
	void OnAnswer(AnswerHandler handler)
	{
		Lock lock(mutex);
		on_answer_.swap(handler);
	}

	static Session &session()
	{
		return Session::Get();
	}
	const Address &address() const
	{
		return address_;
	}
	/** In a process with one role, that one, whatever the object's kind. */
	unsigned role() const
	{
		return session().roles() == kJoint ? office_->role() : session().roles();
	}
	/** From this object to the like-numbered instance on another node. */
	Envelope EnvelopeTo(til_ps_role to_role, Kind kind, int timestamp, int command) const
	{
		Envelope envelope = {};
		int rank = session().rank_as(role());

		// The fork names the process to a KVServer, and the instance to a SimpleApp.
		envelope.sender = NodeId(
		        role(), kind & kPushPull ? rank : rank * session().layout.group_size + address_.instance);
		envelope.kind = kind;
		envelope.to_role = to_role;
		envelope.to_instance = to_role == TIL_PS_SCHEDULER ? 0 : address_.instance;
		envelope.app = address_.app;
		envelope.customer = address_.customer;
		envelope.timestamp = timestamp;
		envelope.command = command;
		return envelope;
	}

	int Begin(std::unique_ptr<Request> request)
	{
		Lock lock(mutex);
		int timestamp = static_cast<int>(next_timestamp_++ & std::numeric_limits<int>::max());

		request->timestamp = timestamp;
		open_.Add(std::move(request));
		return timestamp;
	}
	/** Close the request. @p in_loop says that the caller is a completion, whose waiters need no waking. */
	void Finish(int timestamp, bool in_loop)
	{
		std::shared_ptr<Endpoint> last_reference;
		Lock lock(mutex);

		last_finished_ = open_.Take(timestamp);
		if (open_.empty())
			last_reference.swap(self_);
		if (!ReleaseWaiters(timestamp))
			return;
		if (last_finished_->by_mail) {
			finished_.notify_all();
		} else if (!in_loop) {
			Session::Guard guard;

			lock.unlock();
			if (guard.ps)
				til_ps_wake(guard.ps);
		}
	}
	void Wait(int timestamp)
	{
		Session::Guard guard;
		Waiter waiter(timestamp);
		Lock lock(mutex);
		const Request *request = open_.Find(timestamp);

		if (!request)
			return;

		bool by_mail = request->by_mail;

		last_finished_.reset();
		waiters_.push_back(&waiter);
		lock.unlock();
		for (int minutes = 1; !WaitAMinute(by_mail ? nullptr : guard.ps, waiter); minutes++)
			LOG(WARNING) << "request " << timestamp << " of app " << address_.app << " has waited "
			             << minutes << " min for a node to call Response";
		if (waiter.released)
			return;
		lock.lock();
		waiters_.erase(std::remove(waiters_.begin(), waiters_.end(), &waiter), waiters_.end());
		lock.unlock();
		session().failure.RaiseIfHappened();
	}

	/** One addressee has answered a command. */
	void PostAnswer(const Message &answer)
	{
		std::shared_ptr<Endpoint> self = shared_from_this();

		mailbox->Post([self, answer] { self->HandleAnswer(answer); });
	}

	std::shared_ptr<Mailbox> mailbox;
	std::mutex mutex;
	std::atomic<bool> closed{false};
	/** Set once a pull has been given an empty container, which its completion resizes under the mutex. */
	std::atomic<bool> resizes_containers{false};

private:
	struct Waiter {
		explicit Waiter(int awaited) : timestamp(awaited)
		{
		}
		int timestamp;
		std::atomic<bool> released{false};
	};

	bool ReleaseWaiters(int timestamp)
	{
		size_t before = waiters_.size(), kept = 0;

		for (Waiter *waiter : waiters_) {
			if (waiter->timestamp == timestamp)
				waiter->released.store(true, std::memory_order_release);
			else
				waiters_[kept++] = waiter;
		}
		waiters_.resize(kept);
		return kept < before;
	}
	static bool IsOver(void *waiter)
	{
		return static_cast<Waiter *>(waiter)->released || session().failure.happened() || !session().running();
	}
	/** Drive @p loop, if there is one. */
	bool WaitAMinute(til_ps *loop, Waiter &waiter)
	{
		const std::chrono::nanoseconds minute = std::chrono::minutes(1);

		if (loop) {
			int status = til_ps_wait_until(loop, IsOver, &waiter, minute.count());

			if (status && status != -EAGAIN)
				session().failure.Note(LastError());
		} else {
			Clock::time_point deadline = Clock::now() + minute;
			Lock lock(mutex);

			while (!IsOver(&waiter) && Clock::now() < deadline)
				finished_.wait_for(lock, std::chrono::milliseconds(100));
		}
		return IsOver(&waiter);
	}

	void HandleAnswer(const Message &answer)
	{
		Lock lock(mutex);
		AnswerHandler handler = on_answer_;
		Request *request = open_.Find(answer.envelope.timestamp);
		bool is_last = request && request->is_command && --request->unanswered == 0;

		lock.unlock();
		if (handler)
			handler(answer);
		if (is_last)
			Finish(answer.envelope.timestamp, false);
	}

	ps::Postoffice *office_;
	Address address_;
	AnswerHandler on_answer_;
	std::condition_variable finished_;
	OpenRequests open_;
	/** Its destruction is deferred to the next wait, off the critical path. */
	std::unique_ptr<Request> last_finished_;
	std::vector<Waiter *> waiters_;
	std::shared_ptr<Endpoint> self_;
	unsigned next_timestamp_ = 0;
};

inline void Mail(til_ps *ps, int node, const Envelope &envelope, const std::string &body)
{
	Session &session = Session::Get();
	til_ps_role role = RoleOfNode(node);
	int rank = RankOfNode(node) / session.layout.group_size;
	std::string bytes(reinterpret_cast<const char *>(&envelope), sizeof(envelope));

	bytes += body;
	if (role == TIL_PS_WORKER)
		rank %= session.worker_processes;
	if (til_ps_mail(ps, role, rank, bytes.data(), bytes.size()) && !session.leaving())
		session.failure.Raise(LastError());
}

/** Whether this process's requests to servers travel as mail. */
inline bool CallsByMail()
{
	return !(Session::Get().roles() & TIL_PS_WORKER);
}

/** Start a call, whose kHead part is an Envelope. Its completion, @p done, must pass a failure to CallFailed(). */
inline void Call(til_ps *ps, int server, const til_ps_message &message, til_ps_message *reply, int priority,
                 til_ps_done_fn *done, void *context)
{
	Session &session = Session::Get();
	til_ps_how how = {};

	how.size = sizeof(how);
	how.priority = session.urgent_priorities ? priority : 0;
	how.timeout_ns = session.timeout_ns;
	how.done = done;
	how.context = context;
	if (CallsByMail() ? session.dispatcher.mailed_calls.Start(ps, server, message, reply, how)
	                  : til_ps_call(ps, server, kService, &message, reply, &how, nullptr))
		session.failure.Raise(LastError());
}

inline void CallFailed(int status)
{
	Session &session = Session::Get();

	if (status != -EREMOTEIO || !session.finalizing())
		session.failure.Note(LastError());
}

} // namespace til_lite

#endif

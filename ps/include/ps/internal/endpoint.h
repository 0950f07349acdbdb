/** @file What every SimpleApp is made of: an address, a mailbox and the requests that it has open. */
#ifndef PS_INTERNAL_ENDPOINT_H_
#define PS_INTERNAL_ENDPOINT_H_

#include <ps/internal/postoffice.h>

namespace til_lite
{

struct Request {
	int timestamp = 0;
	bool by_mail = false; /**< Then no poll loop is involved, and a waiter sleeps. */
	std::atomic<size_t> unanswered{0};
	std::atomic<bool> finished{false};
};

/** Shared by an object and its open calls, which may outlive it. */
class Endpoint : public std::enable_shared_from_this<Endpoint>
{
public:
	using AnswerHandler = std::function<void(const Letter &)>;

	Endpoint(int app, int customer, ps::Postoffice *office) : office_(office)
	{
		bool joint_worker = session().roles() == kJoint && office->role_ == TIL_PS_WORKER;

		address_ = {joint_worker, office->instance_, app, customer};
		mailbox = session().switchboard.MailboxAt(address_);
	}
	void Open(Mailbox::Handler default_on_command)
	{
		std::shared_ptr<Endpoint> self = shared_from_this();

		CHECK(mailbox->Attach(std::move(default_on_command)))
		        << "App " << address_.app << " already has a customer " << address_.customer << '.';
		session().switchboard.OnAnswer(address_, [self](const Letter &answer) { self->Hear(answer); });
	}
	void Close()
	{
		AnswerHandler handler;
		Lock lock(mutex);

		closed = true;
		handler.swap(on_answer_);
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

	int Begin(const std::shared_ptr<Request> &request)
	{
		Lock lock(mutex);

		request->timestamp = static_cast<int>(next_timestamp_++ & std::numeric_limits<int>::max());
		open_.emplace(request->timestamp, request);
		return request->timestamp;
	}
	/** @p in_loop says that the caller is a completion, whose waiters need no waking. */
	void Finish(Request &request, bool in_loop)
	{
		Lock lock(mutex);

		open_.erase(request.timestamp);
		request.finished.store(true, std::memory_order_release);
		lock.unlock();
		if (request.by_mail) {
			finished_.notify_all();
		} else if (!in_loop) {
			Session::Use use;

			if (use.ps)
				til_ps_wake(use.ps);
		}
	}
	void Wait(int timestamp)
	{
		const std::chrono::seconds warning_interval(60);
		std::shared_ptr<Request> request = Find(timestamp);

		for (int minutes = 1; request && !WaitFor(*request, warning_interval); minutes++)
			LOG(WARNING) << "request " << timestamp << " of app " << address_.app << " has waited "
			             << minutes << " min for " << request->unanswered << " node(s) to call Response";
	}

	/** One addressee has answered a command. */
	void Hear(const Letter &answer)
	{
		std::shared_ptr<Endpoint> self = shared_from_this();

		mailbox->Post([self, answer] {
			std::shared_ptr<Request> request = self->Find(answer.envelope.timestamp);
			Lock lock(self->mutex);
			AnswerHandler handler = self->on_answer_;

			lock.unlock();
			if (handler)
				handler(answer);
			if (request && --request->unanswered == 0)
				self->Finish(*request, false);
		});
	}

	std::shared_ptr<Mailbox> mailbox;
	std::mutex mutex;
	std::atomic<bool> closed{false};

private:
	std::shared_ptr<Request> Find(int timestamp)
	{
		Lock lock(mutex);
		auto found = open_.find(timestamp);

		return found == open_.end() ? nullptr : found->second;
	}

	static bool IsOver(void *request)
	{
		return static_cast<Request *>(request)->finished || session().failure.happened() ||
		       !session().running();
	}
	bool WaitFor(Request &request, std::chrono::nanoseconds limit)
	{
		Session::Use use;

		if (request.by_mail) {
			Clock::time_point deadline = Clock::now() + limit;
			Lock lock(mutex);

			while (!IsOver(&request) && Clock::now() < deadline)
				finished_.wait_for(lock, std::chrono::milliseconds(100));
		} else if (use.ps) {
			int status = til_ps_wait_until(use.ps, IsOver, &request, limit.count());

			if (status && status != -EAGAIN)
				session().failure.Note(til_last_error());
		}
		if (!request.finished)
			session().failure.RaiseIfHappened();
		return IsOver(&request);
	}

	ps::Postoffice *office_;
	Address address_;
	AnswerHandler on_answer_;
	std::condition_variable finished_;
	std::unordered_map<int, std::shared_ptr<Request>> open_;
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
		session.failure.Raise(til_last_error());
}

/** Start a call whose completion is @p done, which must end with CallEnded(). */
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
	session.open_calls++;
	if (til_ps_call(ps, server, kService, &message, reply, &how, nullptr)) {
		session.open_calls--;
		session.failure.Raise(til_last_error());
	}
}

inline void CallEnded(int status)
{
	Session &session = Session::Get();

	if (status && !(status == -EREMOTEIO && session.finalizing()))
		session.failure.Note(til_last_error());
	session.open_calls--;
}

} // namespace til_lite

#endif

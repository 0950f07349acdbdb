/** @file Where one object's messages wait, from before it exists, and where its handlers and callbacks run. */
#ifndef PS_INTERNAL_MAILBOX_H_
#define PS_INTERNAL_MAILBOX_H_

#include <deque>
#include <list>
#include <map>
#include <ps/internal/envelope.h>
#include <tuple>

namespace til_lite
{

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

/** How many of the program's threads are inside a call that may block. */
inline std::atomic<int> &ThreadsInLibrary()
{
	static std::atomic<int> count(0);
	return count;
}

/**
 * One thing runs at a time: on the mailbox's own thread or, to save a hand-off, on the one that brought it.
 * An exception that leaves a handler or callback ends the process, as in ps-lite.
 */
class Mailbox : public std::enable_shared_from_this<Mailbox>
{
public:
	using Handler = std::function<void(const Message &)>;
	using Task = std::function<void()>;

	/** @return false if it has an object already. */
	bool Attach(Handler default_on_command)
	{
		Lock lock(mutex_);

		if (attached_)
			return false;
		attached_ = true;
		handler_overdue_ = closing_;
		Replace(on_command_, std::move(default_on_command));
		return true;
	}
	/** No handler runs after this. */
	void Detach()
	{
		std::list<Handler> handlers;
		std::deque<Task> tasks;
		Lock lock(mutex_);

		attached_ = command_handler_set_ = false;
		on_data_ = on_command_ = nullptr;
		tasks.swap(tasks_);
		idle_.wait(lock, [this] { return !Busy(); });
		// Unless one of them is the caller.
		if (runner_ == std::thread::id())
			handlers.swap(handlers_);
		lock.unlock();
		for (const Task &task : tasks)
			task();
	}
	void SetDataHandler(Handler handler)
	{
		Lock lock(mutex_);
		Replace(on_data_, std::move(handler));
	}
	void SetCommandHandler(Handler handler)
	{
		Lock lock(mutex_);

		command_handler_set_ = true;
		Replace(on_command_, std::move(handler));
	}

	/** Queue a request for the mailbox's own thread. */
	void Deliver(Message &&message)
	{
		Lock lock(mutex_);

		Put(std::move(message));
		WakeThread();
	}
	/**
	 * Queue a request and serve on this thread, until more calls have come that might outrank those here.
	 * @return Whether they have: then the caller must come back, or call ServeOnOwnThread().
	 */
	bool DeliverAndServe(Message &&message, til_ps *ps)
	{
		Lock lock(mutex_);

		Put(std::move(message));
		while (!til_ps_calls_waiting(ps, kService)) {
			if (!RunOne(lock) || !HasWork()) {
				WakeThread();
				return false;
			}
		}
		return true;
	}
	/** Queue a task. If the mailbox's object has been destroyed, run the task at once instead. */
	void Post(Task task)
	{
		Lock lock(mutex_);

		if (attached_) {
			tasks_.push_back(std::move(task));
			WakeThread();
		} else {
			lock.unlock();
			task();
		}
	}
	void ServeOnOwnThread()
	{
		Lock lock(mutex_);
		WakeThread();
	}

	/** Claim the call that a reply answers, and learn its kind. Null if it came as mail or has been answered. */
	til_ps_incoming *TakeCall(int sender, int customer, int timestamp, Kind *kind)
	{
		CallName name(sender, customer, timestamp);
		Lock lock(mutex_);
		OpenCall taken = {};

		if (current_.call && current_name_ == name) {
			std::swap(taken, current_);
		} else {
			auto held = held_.find(name);

			if (held != held_.end()) {
				taken = held->second;
				held_.erase(held);
			}
		}
		*kind = taken.kind;
		return taken.call;
	}

	/** Wait until all that can run has run. */
	void Drain()
	{
		Lock lock(mutex_);

		handler_overdue_ = true;
		WakeThread();
		idle_.wait(lock, [this] { return runner_ == std::this_thread::get_id() || !(Busy() || Next()); });
	}
	/** Refuse, from now on, whatever a handler does not answer at once, so that no worker waits for it. */
	void Close()
	{
		Drain();

		Lock lock(mutex_);

		closing_ = true;
		RefuseUnanswered(lock);
	}

private:
	using CallName = std::tuple<int, int, int>;
	struct OpenCall {
		til_ps_incoming *call;
		Kind kind;
	};
	enum Source {
		kNothing,
		kTasks,
		kCommands,
		kData
	};

	static bool ServedLater(const Message &a, const Message &b)
	{
		if (a.envelope.priority != b.envelope.priority)
			return a.envelope.priority < b.envelope.priority;
		return a.arrival > b.arrival;
	}

	void Put(Message &&message)
	{
		message.arrival = arrivals_++;
		if (message.envelope.kind == kCommand) {
			commands_.push_back(std::move(message));
		} else {
			data_.push_back(std::move(message));
			if (data_.size() > 1)
				std::push_heap(data_.begin(), data_.end(), ServedLater);
		}
	}
	/** The old handler may be running, so it lasts until the object goes. */
	void Replace(Handler *&slot, Handler handler)
	{
		handlers_.push_back(std::move(handler));
		slot = &handlers_.back();
		WakeThread();
	}

	bool Busy() const
	{
		return runner_ != std::thread::id() && runner_ != std::this_thread::get_id();
	}
	bool HasWork() const
	{
		return !tasks_.empty() || !commands_.empty() || !data_.empty();
	}
	/** While no handler is set, requests wait in order, up to a deadline. */
	Source Next() const
	{
		if (!tasks_.empty())
			return kTasks;
		if (!attached_)
			return kNothing;

		bool data_counts = !data_.empty() && (on_data_ || !handler_overdue_);

		if (!commands_.empty() && (!data_counts || ServedLater(data_.front(), commands_.front())))
			return command_handler_set_ || handler_overdue_ ? kCommands : kNothing;
		return data_counts && on_data_ ? kData : kNothing;
	}

	bool RunOne(Lock &lock) noexcept
	{
		Source source = runner_ == std::thread::id() ? Next() : kNothing;

		if (source == kNothing)
			return false;
		runner_ = std::this_thread::get_id();
		if (source == kTasks)
			RunTask(lock);
		else
			RunHandler(lock, source);
		if (closing_)
			RefuseUnanswered(lock);
		runner_ = std::thread::id();
		idle_.notify_all();
		return true;
	}
	void RunTask(Lock &lock)
	{
		Task task = std::move(tasks_.front());

		tasks_.pop_front();
		lock.unlock();
		task();
		task = nullptr;
		lock.lock();
	}
	Message TakeMessage(Source source)
	{
		if (source == kData)
			std::pop_heap(data_.begin(), data_.end(), ServedLater);

		Message message = std::move(source == kData ? data_.back() : commands_.front());

		if (source == kData)
			data_.pop_back();
		else
			commands_.pop_front();
		return message;
	}
	void RunHandler(Lock &lock, Source source)
	{
		const Handler &handler = *(source == kData ? on_data_ : on_command_);
		Message message = TakeMessage(source);
		const Envelope &envelope = message.envelope;

		current_name_ = CallName(envelope.sender, envelope.customer, envelope.timestamp);
		current_ = {message.call, envelope.kind};
		lock.unlock();
		handler(message);
		lock.lock();
		if (current_.call)
			held_.emplace(current_name_, current_);
		current_ = {};
	}

	void RefuseUnanswered(Lock &lock)
	{
		std::vector<til_ps_incoming *> calls;

		for (const auto &held : held_)
			calls.push_back(held.second.call);
		held_.clear();
		while (!on_data_ && !data_.empty())
			calls.push_back(TakeMessage(kData).call);
		while (!attached_ && !commands_.empty())
			calls.push_back(TakeMessage(kCommands).call);
		lock.unlock();
		for (til_ps_incoming *call : calls) {
			if (call)
				til_ps_refuse(call, "the server was finalized before it answered");
		}
		lock.lock();
	}

	void WakeThread()
	{
		if (!HasWork() || !(attached_ || closing_))
			return;
		if (!has_thread_)
			std::thread(&Mailbox::ThreadMain, shared_from_this()).detach();
		has_thread_ = true;
		work_.notify_one();
	}
	/** The thread ends when it has had nothing to do for a while. */
	void ThreadMain()
	{
		const std::chrono::milliseconds tick(20), idle_limit(2000);
		Clock::time_point last_run = Clock::now();
		bool program_was_blocked = false;
		Lock lock(mutex_);

		for (;;) {
			if (RunOne(lock)) {
				last_run = Clock::now();
				program_was_blocked = false;
				continue;
			}
			if (closing_)
				RefuseUnanswered(lock);
			if (Next() && !Busy())
				continue;
			if (!HasWork() || !attached_) {
				if (work_.wait_for(lock, idle_limit) == std::cv_status::timeout &&
				    !(HasWork() && attached_))
					break;
				last_run = Clock::now();
			} else if (work_.wait_for(lock, tick) == std::cv_status::timeout && !Busy() && !Next()) {
				// A program that has gone on to block is not about to set the handler.
				bool blocked = ThreadsInLibrary() > 0;

				handler_overdue_ |= (blocked && program_was_blocked) ||
				                    Clock::now() - last_run > std::chrono::seconds(5);
				program_was_blocked = blocked;
			}
		}
		has_thread_ = false;
	}

	std::mutex mutex_;
	std::condition_variable work_, idle_;
	std::deque<Task> tasks_;
	std::deque<Message> commands_;
	std::vector<Message> data_; /**< A heap. */
	uint64_t arrivals_ = 0;
	std::list<Handler> handlers_;
	Handler *on_data_ = nullptr;
	Handler *on_command_ = nullptr;
	std::thread::id runner_;
	CallName current_name_;
	OpenCall current_ = {};
	std::multimap<CallName, OpenCall> held_;
	bool attached_ = false;
	bool command_handler_set_ = false;
	bool handler_overdue_ = false;
	bool closing_ = false;
	bool has_thread_ = false;
};

} // namespace til_lite

#endif

/** @file Reports a failed job to a ps-lite program. ps-lite has no error returns: its jobs hang instead. */
#ifndef PS_INTERNAL_FAILURE_H_
#define PS_INTERNAL_FAILURE_H_

#include <ps/internal/mailed_calls.h>

namespace til_lite
{

class Failure
{
public:
	/** Only the first cause is kept. */
	void Note(const std::string &why)
	{
		Lock lock(mutex_);

		if (!happened_) {
			why_ = why;
			since_ = Clock::now();
			happened_ = true;
		}
	}
	bool happened() const
	{
		return happened_;
	}
	[[noreturn]] void Raise(const std::string &why)
	{
		Note(why);
		raised_ = true;
		Throw(why_);
	}
	void RaiseIfHappened()
	{
		if (happened_)
			Raise("");
	}
	/** A program that only waits for callbacks or requests makes no call that could report the failure. */
	void ExitIfNotRaised()
	{
		if (happened_ && !raised_ && Clock::now() - since_ > std::chrono::seconds(1)) {
			LOG(ERROR) << why_;
			ExitWithFailure();
		}
	}
	void Clear()
	{
		happened_ = raised_ = false;
	}

private:
	std::mutex mutex_;
	std::string why_;
	Clock::time_point since_;
	std::atomic<bool> happened_{false};
	std::atomic<bool> raised_{false};
};

/** A thread that looks for the job's failure, and notes since when each watched node has been gone. */
class Monitor
{
public:
	void Start(til_ps *ps, Failure *failure, MailedCalls *calls,
	           const std::vector<std::pair<int, int>> &ids_and_ranks)
	{
		stopping_ = false;
		gone_since_.clear();
		thread_ = std::thread([this, ps, failure, calls, ids_and_ranks] {
			const std::chrono::nanoseconds period(kMonitorPeriodNs);
			Lock lock(mutex_);

			while (!stop_.wait_for(lock, period, [this] { return stopping_; })) {
				std::string overdue = calls->FindOverdue(ps);

				if (til_ps_status(ps))
					failure->Note(LastError());
				else if (!overdue.empty())
					failure->Note(overdue);
				failure->ExitIfNotRaised();
				for (const auto &node : ids_and_ranks) {
					if (til_ps_is_present(ps, RoleOfNode(node.first), node.second))
						gone_since_.erase(node.first);
					else
						gone_since_.emplace(node.first, Clock::now());
				}
			}
		});
	}
	void Stop()
	{
		Lock lock(mutex_);

		stopping_ = true;
		stop_.notify_one();
		lock.unlock();
		if (thread_.joinable())
			thread_.join();
	}
	std::vector<int> GoneFor(std::chrono::seconds least)
	{
		std::vector<int> ids;
		Lock lock(mutex_);

		for (const auto &node : gone_since_) {
			if (Clock::now() - node.second > least)
				ids.push_back(node.first);
		}
		return ids;
	}

private:
	std::mutex mutex_;
	std::condition_variable stop_;
	std::thread thread_;
	std::map<int, Clock::time_point> gone_since_;
	bool stopping_ = false;
};

} // namespace til_lite

#endif

/** @file The process's membership of the job, from Start() to Finalize(). */
#ifndef PS_INTERNAL_SESSION_H_
#define PS_INTERNAL_SESSION_H_

#include <ps/internal/dispatcher.h>
#include <ps/internal/failure.h>
#include <set>

namespace til_lite
{

/** The customer ids that have called Start(), which decide whose Finalize() takes the process out of the job. */
class Customers
{
public:
	void Add(int id)
	{
		Lock lock(mutex_);

		running_.insert(id);
		had_zero_ |= id == 0;
	}
	/** @return Whether it is customer 0, as in ps-lite, or else the last one of a process that has no customer 0.
	 */
	bool Remove(int id)
	{
		Lock lock(mutex_);
		bool was_running = running_.erase(id) != 0;

		return id == 0 || (was_running && running_.empty() && !had_zero_);
	}
	void Clear()
	{
		Lock lock(mutex_);

		running_.clear();
		had_zero_ = false;
	}

private:
	std::mutex mutex_;
	std::set<int> running_;
	bool had_zero_ = false;
};

class Session
{
public:
	/** Never destroyed, as a program's objects may outlive main(). */
	static Session &Get()
	{
		static Session *const instance = new Session;
		return *instance;
	}

	/** Keeps the handle open while it lasts. */
	class Guard
	{
	public:
		Guard()
		{
			ThreadsInLibrary()++;
			ps = Get().ps_;
		}
		~Guard()
		{
			ThreadsInLibrary()--;
		}
		Guard(const Guard &) = delete;
		Guard &operator=(const Guard &) = delete;

		/** False once the node is leaving: a callback that runs so late may still try to make requests. */
		bool InJob() const
		{
			CHECK(ps || Get().leaving()) << "This call is allowed only between ps::Start and ps::Finalize.";
			return ps != nullptr;
		}

		til_ps *ps; /**< Null outside a job. */
	};

	/** The first caller joins the job. Each thread that calls meanwhile counts as one more of its workers. */
	void Start(int customer, unsigned wanted_roles, int wanted_rank, bool as_fork)
	{
		customers_.Add(customer);
		worker_slots_++;

		Lock lock(lifecycle_);

		if (ps_)
			return;
		try {
			Join(wanted_roles, wanted_rank, as_fork);
		} catch (...) {
			worker_slots_--;
			customers_.Remove(customer);
			throw;
		}
	}

	void Barrier(int group)
	{
		Guard guard;

		if (layout.CallersIn(group) > 1 && guard.InJob() && ArriveAtBarrier(guard.ps, group))
			failure.Raise(LastError());
	}
	/** Wait at a barrier once for each role of this process. */
	void BarrierOfEveryone()
	{
		Guard guard;

		if (guard.InJob() && ArriveAsEveryRole(guard.ps))
			failure.Raise(LastError());
	}

	void Finalize(int customer, bool do_barrier)
	{
		bool is_last_customer = customers_.Remove(customer), all_arrived = false;

		if (is_last_customer) {
			finalizing_ = true;
			dispatcher.mailed_calls.BeginFinalize();
		}
		if (do_barrier) {
			Guard guard;

			// It also fails, harmlessly, where another node has chosen to leave without one.
			all_arrived = guard.ps && !failure.happened() && ArriveAsEveryRole(guard.ps) == 0;
		}
		if (is_last_customer && !Leave(all_arrived))
			return;
		failure.RaiseIfHappened();
		if (is_last_customer && exit_callback)
			exit_callback();
	}

	/** Before the start, what DMLC_ROLE says. */
	unsigned roles() const
	{
		unsigned known = roles_;
		return known ? known : RolesNamed(Variable("DMLC_ROLE"));
	}
	unsigned main_role() const
	{
		unsigned all = roles();
		return all == kJoint ? static_cast<unsigned>(TIL_PS_SERVER) : all;
	}
	int rank_as(unsigned role) const
	{
		return role == TIL_PS_SERVER ? server_rank_ : rank_;
	}
	bool running() const
	{
		return ps_ != nullptr;
	}
	/** From here on a server may have passed the last barrier, and refuse what it holds. */
	bool finalizing() const
	{
		return finalizing_;
	}
	/** Whether the last barrier has passed, after which other nodes may have exited. */
	bool leaving() const
	{
		return leaving_;
	}

	// Fixed while the job runs.
	Layout layout;
	int worker_processes = 0;
	int preferred_rank = -1;
	int verbosity = 0;
	uint64_t timeout_ns = TIL_NEVER;
	bool fork_dialect = false;
	bool urgent_priorities = false;
	bool replacement = false;

	std::function<void()> exit_callback;
	Dispatcher dispatcher;
	Failure failure;
	Monitor monitor;

private:
	void Join(unsigned wanted_roles, int wanted_rank, bool as_fork)
	{
		layout = Layout::FromEnvironment(as_fork);
		roles_ = wanted_roles;
		preferred_rank = wanted_roles == TIL_PS_SCHEDULER ? -1 : wanted_rank;
		fork_dialect = as_fork;
		verbosity = ps::GetEnv("PS_VERBOSE", 0);
		urgent_priorities = Variable("DMLC_PS_VAN_TYPE") == "p3";
		finalizing_ = false;
		failure.Clear();

		Settings settings = SettingsFor(layout, preferred_rank);
		til_ps *ps = Open(settings);

		timeout_ns = til_settings_given(settings.get(), "timeout")
		                     ? til_settings_number(settings.get(), "timeout")
		                     : TIL_NEVER;
		rank_ = std::max(til_ps_rank(ps), 0);
		server_rank_ = til_ps_server_rank(ps);
		worker_processes = til_ps_worker_count(ps);
		replacement = til_ps_is_replacement(ps);
		if (!as_fork)
			setenv("DMLC_RANK", std::to_string(rank_).c_str(), 1);
		LOG_IF(INFO, verbosity > 0) << "node " << NodeId(main_role(), rank_as(main_role())) << " has joined "
		                            << layout.workers << " workers and " << layout.servers << " servers";
		ps_ = ps;
		monitor.Start(ps, &failure, &dispatcher.mailed_calls, NodesToWatch());
		if (dispatcher.Connect(ps, wanted_roles))
			failure.Raise(LastError());
	}

	til_ps *Open(const Settings &settings)
	{
		til_ps_options options = {};
		til_ps *ps = nullptr;

		options.size = sizeof(options);
		options.settings = settings.get();
		options.roles = roles_;
		options.interrupted_context = this;
		if (roles_ == TIL_PS_WORKER)
			options.worker_seats = [](void *self) -> unsigned {
				return static_cast<Session *>(self)->worker_slots_;
			};
		if (til_ps_open(&options, &ps))
			failure.Raise(LastError());
		return ps;
	}

	std::vector<std::pair<int, int>> NodesToWatch() const
	{
		std::vector<std::pair<int, int>> nodes;

		if (roles_ != TIL_PS_SCHEDULER)
			return nodes;
		for (int id : layout.members.at(ps::kWorkerGroup + ps::kServerGroup)) {
			int rank = RankOfNode(id) / layout.group_size;

			if (RoleOfNode(id) == TIL_PS_SERVER || rank < worker_processes)
				nodes.emplace_back(id, rank);
		}
		return nodes;
	}

	int ArriveAtBarrier(til_ps *ps, int group) const
	{
		return til_ps_barrier_of(ps, group, layout.CallersIn(group), TIL_NEVER);
	}
	int ArriveAsEveryRole(til_ps *ps) const
	{
		std::thread other_role;

		if (roles_ == kJoint)
			other_role = std::thread(&Session::ArriveAtBarrier, this, ps, kEveryone);

		int status = ArriveAtBarrier(ps, kEveryone);

		if (other_role.joinable())
			other_role.join();
		return status;
	}

	/** @return false if it had left already. */
	bool Leave(bool all_arrived)
	{
		Lock lock(lifecycle_);
		til_ps *ps = ps_;

		if (!ps)
			return false;
		leaving_ = true;
		if (all_arrived)
			dispatcher.Close();
		else
			dispatcher.Drain();
		if (!(roles_ & TIL_PS_WORKER))
			til_ps_serve(ps, TIL_NEVER);
		if (roles_ != kJoint || til_ps_status(ps))
			dispatcher.Close();
		monitor.Stop();
		ps_ = nullptr;
		for (; ThreadsInLibrary() > 0; std::this_thread::sleep_for(std::chrono::microseconds(200)))
			til_ps_wake(ps);
		if (til_ps_close(ps))
			failure.Note(LastError());
		dispatcher.mailed_calls.Abandon();
		dispatcher.Drain();
		dispatcher.Reset();
		customers_.Clear();
		worker_slots_ = 0;
		leaving_ = false;
		return true;
	}

	Customers customers_;
	std::mutex lifecycle_;
	std::atomic<til_ps *> ps_{nullptr};
	std::atomic<unsigned> worker_slots_{0};
	std::atomic<unsigned> roles_{0};
	std::atomic<bool> finalizing_{false};
	std::atomic<bool> leaving_{false};
	int rank_ = 0;
	int server_rank_ = 0;
};

} // namespace til_lite

#endif

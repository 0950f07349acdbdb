/** @file The ps-lite interface: a node's view of the job. */
#ifndef PS_INTERNAL_POSTOFFICE_H_
#define PS_INTERNAL_POSTOFFICE_H_

#include <ps/internal/session.h>

#define PS_VLOG(level) LOG_IF(INFO, (level) <= ::ps::Postoffice::Get()->verbose())

namespace til_lite
{
class Endpoint;

// The calls without a customer id are templates, so that an id of any integer type still selects the call with one.
template <class T> using IfBool = typename std::enable_if<std::is_same<T, bool>::value, int>::type;
template <class T> using IfText = typename std::enable_if<std::is_convertible<T, const char *>::value, int>::type;
} // namespace til_lite

namespace ps
{

struct Node {
	enum Role {
		SERVER,
		WORKER,
		SCHEDULER,
		JOINT
	};
};

class Postoffice
{
public:
	using Callback = std::function<void()>;

	/** In a joint process, the server. */
	static Postoffice *Get()
	{
		static Postoffice *const instance = new Postoffice(0, 0);
		return instance;
	}
	static Postoffice *GetWorker(int index = 0)
	{
		return Instance(TIL_PS_WORKER, index);
	}
	static Postoffice *GetServer(int index = 0)
	{
		return Instance(TIL_PS_SERVER, index);
	}
	static Postoffice *GetScheduler()
	{
		return Instance(TIL_PS_SCHEDULER, 0);
	}

	void Start(int customer_id, const char * /*argv0*/, bool do_barrier)
	{
		session().Start(customer_id, til_lite::RequiredRoles(til_lite::RequiredVariable("DMLC_ROLE")), -1,
		                false);
		if (do_barrier && !is_recovery())
			session().BarrierOfEveryone();
	}
	void Finalize(int customer_id, bool do_barrier = true)
	{
		session().Finalize(customer_id, do_barrier);
	}
	void RegisterExitCallback(const Callback &callback)
	{
		session().exit_callback = callback;
	}
	void Barrier(int /*customer_id*/, int node_group)
	{
		if (node_group <= til_lite::kEveryone && GetNodeIDs(node_group).size() > 1) {
			CHECK(node_group & (role_ ? role_ : session().roles()))
			        << "A " << role_str() << " is not in the barrier's group, " << node_group << '.';
			session().Barrier(node_group);
		}
	}

	// The same calls as they were before ps-lite had customer ids.
	void Start(const char *argv0, bool do_barrier)
	{
		Start(0, argv0, do_barrier);
	}
	template <class Flag = bool, til_lite::IfBool<Flag> = 0> void Finalize(Flag do_barrier = true)
	{
		Finalize(0, do_barrier);
	}
	void Barrier(int node_group)
	{
		Barrier(0, node_group);
	}

	const std::vector<Range> &GetServerKeyRanges() const
	{
		return session().layout.key_ranges;
	}
	const std::vector<int> &GetNodeIDs(int node_id) const
	{
		auto found = session().layout.members.find(node_id);

		CHECK(found != session().layout.members.end()) << "The job has no node " << node_id << '.';
		return found->second;
	}
	std::vector<int> GetDeadNodes(int seconds = 60) const
	{
		return seconds ? session().monitor.GoneFor(std::chrono::seconds(seconds)) : std::vector<int>();
	}

	static int WorkerRankToID(int rank)
	{
		return til_lite::NodeId(TIL_PS_WORKER, rank);
	}
	static int ServerRankToID(int rank)
	{
		return til_lite::NodeId(TIL_PS_SERVER, rank);
	}
	static int IDtoRank(int id)
	{
		return til_lite::RankOfNode(id);
	}

	int num_workers() const
	{
		return session().running() ? session().layout.workers : 0;
	}
	int num_servers() const
	{
		return session().running() ? session().layout.servers : 0;
	}
	int num_worker_instances() const
	{
		return num_workers() * group_size();
	}
	int num_server_instances() const
	{
		return num_servers() * group_size();
	}
	int group_size() const
	{
		return session().layout.group_size;
	}
	int my_rank() const
	{
		return session().rank_as(role()) * group_size() + instance_;
	}
	int preferred_rank() const
	{
		return session().preferred_rank < 0 ? -1 : session().preferred_rank * group_size() + instance_;
	}
	int is_worker() const
	{
		return role() == TIL_PS_WORKER;
	}
	int is_server() const
	{
		return role() == TIL_PS_SERVER;
	}
	int is_scheduler() const
	{
		return role() == TIL_PS_SCHEDULER;
	}
	std::string role_str() const
	{
		if (is_scheduler())
			return "scheduler";
		return is_server() ? "server" : "worker";
	}
	int verbose() const
	{
		return session().running() ? session().verbosity : GetEnv("PS_VERBOSE", 0);
	}
	bool is_recovery() const
	{
		return session().replacement;
	}

private:
	friend class til_lite::Endpoint;

	Postoffice(unsigned role, int instance) : role_(role), instance_(instance)
	{
	}
	static til_lite::Session &session()
	{
		return til_lite::Session::Get();
	}
	static Postoffice *Instance(unsigned role, int index)
	{
		static std::mutex mutex;
		static auto *const instances = new std::map<std::pair<unsigned, int>, Postoffice>;
		til_lite::Lock lock(mutex);

		CHECK(index >= 0 && (!session().running() || index < session().layout.group_size))
		        << "There is no instance " << index << ": see DMLC_GROUP_SIZE.";
		return &instances->emplace(std::make_pair(role, index), Postoffice(role, index)).first->second;
	}
	unsigned role() const
	{
		return role_ ? role_ : session().main_role();
	}

	unsigned role_; /**< 0 for whichever the process has. */
	int instance_;
};

} // namespace ps

#endif

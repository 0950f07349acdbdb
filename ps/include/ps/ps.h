/**
 * @file The interface of ps-lite and of its ByteDance fork, over tillite. Header-only C++11.
 *
 * Build with `pkg-config --cflags --libs tillite-ps`. docs/ps-lite.md lists the differences.
 */
#ifndef PS_PS_H_
#define PS_PS_H_

#include <ps/kv_app.h>

namespace ps
{

inline int NumWorkers()
{
	return Postoffice::Get()->num_workers();
}

inline int NumServers()
{
	return Postoffice::Get()->num_servers();
}

inline bool IsWorker()
{
	return Postoffice::Get()->is_worker();
}

inline bool IsServer()
{
	return Postoffice::Get()->is_server();
}

inline bool IsScheduler()
{
	return Postoffice::Get()->is_scheduler();
}

inline int MyRank()
{
	return Postoffice::Get()->my_rank() / Postoffice::Get()->group_size();
}

/** Join the job that the DMLC_* variables describe, and wait until every node has called this. */
inline void Start(int customer_id, const char *argv0 = nullptr)
{
	Postoffice::Get()->Start(customer_id, argv0, true);
}

/** Join without the barrier. The rank is valid on return. */
inline void StartAsync(int customer_id, const char *argv0 = nullptr)
{
	Postoffice::Get()->Start(customer_id, argv0, false);
}

/**
 * Customer 0, or the last customer of a process that has no customer 0, also leaves the job and runs the exit callback.
 * A server serves until the workers have left.
 */
inline void Finalize(int customer_id, bool do_barrier = true)
{
	Postoffice::Get()->Finalize(customer_id, do_barrier);
}

inline void RegisterExitCallback(const std::function<void()> &callback)
{
	Postoffice::Get()->RegisterExitCallback(callback);
}

// The same calls as they were before ps-lite had customer ids.

template <class Text = const char *, til_lite::IfText<Text> = 0> void Start(Text argv0 = nullptr)
{
	Start(0, argv0);
}

template <class Text = const char *, til_lite::IfText<Text> = 0> void StartAsync(Text argv0 = nullptr)
{
	StartAsync(0, argv0);
}

template <class Flag = bool, til_lite::IfBool<Flag> = 0> void Finalize(Flag do_barrier = true)
{
	Finalize(0, do_barrier);
}

// The ByteDance fork's start and stop.

inline Node::Role GetRole(const std::string &name)
{
	switch (til_lite::RequiredRoles(name)) {
	case TIL_PS_WORKER:
		return Node::WORKER;
	case TIL_PS_SERVER:
		return Node::SERVER;
	case TIL_PS_SCHEDULER:
		return Node::SCHEDULER;
	default:
		return Node::JOINT;
	}
}

/** @p rank is the one to ask for, or -1 for any. */
inline void StartPS(int customer_id, Node::Role role, int rank, bool do_barrier, const char * /*argv0*/ = nullptr)
{
	static const unsigned roles[] = {TIL_PS_SERVER, TIL_PS_WORKER, TIL_PS_SCHEDULER, til_lite::kJoint};
	til_lite::Session &session = til_lite::Session::Get();

	session.Start(customer_id, roles[role], rank, true);
	if (do_barrier && !session.replacement)
		session.BarrierOfEveryone();
}

inline void Finalize(int customer_id, Node::Role /*role*/, bool do_barrier = true)
{
	Finalize(customer_id, do_barrier);
}

} // namespace ps

#endif

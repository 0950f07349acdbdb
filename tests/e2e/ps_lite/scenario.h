// Each scenario is a whole ps-lite program, run in every role. It fails by a CHECK.
#ifndef SCENARIO_H
#define SCENARIO_H

#include "ps/ps.h"

using namespace ps;

bool Register(const char *name, void (*run)());

#define SCENARIO(name)                                                                                                 \
	static void name();                                                                                            \
	static const bool name##_is_registered = Register(#name, name);                                                \
	static void name()

inline void Pause(int milliseconds)
{
	std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

inline Key KeyOn(int server, Key offset)
{
	return Postoffice::Get()->GetServerKeyRanges()[server].begin() + offset;
}

/** Ascending keys over all servers, distinct for each @p owner. */
inline std::vector<Key> SpreadKeys(size_t count, int owner)
{
	std::vector<Key> keys(count);

	for (size_t i = 0; i < count; i++)
		keys[i] = kMaxKey / count * i + owner;
	return keys;
}

template <class Val> void Serve(const typename KVServer<Val>::ReqHandle &handle, int app = 0)
{
	if (!IsServer())
		return;

	auto *server = new KVServer<Val>(app);

	server->set_request_handle(handle);
	RegisterExitCallback([server] { delete server; });
}

template <class Action> bool IsFatal(Action action)
{
	try {
		action();
	} catch (const dmlc::Error &) {
		return true;
	}
	return false;
}

#endif

/** @file What the DMLC_* variables say about the job, and the tillite settings that say the same. */
#ifndef PS_INTERNAL_LAUNCH_H_
#define PS_INTERNAL_LAUNCH_H_

#include <ps/range.h>
#include <tillite/ps.h>

namespace til_lite
{

constexpr unsigned kJoint = TIL_PS_WORKER | TIL_PS_SERVER;
constexpr int kEveryone = ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup;

[[noreturn]] inline void ExitWithFailure()
{
	std::cout.flush();
	std::fflush(nullptr);
	std::_Exit(EXIT_FAILURE);
}

/** Throw dmlc::Error for a failure that is not a bug in the program. Uncaught, it exits with status 1. */
[[noreturn]] inline void Throw(const std::string &why)
{
	std::set_terminate(ExitWithFailure);
	LOG(FATAL) << why;
	std::abort();
}

/** til_last_error(), with the C calls and the settings that ps-lite has its own names for replaced by those names. */
inline std::string LastError()
{
	static const char *const translations[][2] = {
	        {"til_ps_close()", "ps::Finalize()"},
	        {"`workers`", "DMLC_NUM_WORKER"},
	        {"`servers`", "DMLC_NUM_SERVER"},
	        {"`scheduler` address", "DMLC_PS_ROOT_PORT"},
	        {"`elastic`", "PS_HEARTBEAT_TIMEOUT"},
	        {"`interface` (TILLITE_INTERFACE)", "DMLC_INTERFACE"},
	        {"mail of", "a message of"},
	        {"use a call or a table", "send it in parts, or from a worker's KVWorker"},
	};
	std::string text = til_last_error();

	for (const auto &pair : translations) {
		for (size_t at; (at = text.find(pair[0])) != std::string::npos;)
			text.replace(at, std::string(pair[0]).size(), pair[1]);
	}
	return text;
}

inline std::string Variable(const char *name)
{
	return ps::GetEnv(name, "");
}

inline std::string RequiredVariable(const char *name)
{
	std::string text = Variable(name);

	if (text.empty())
		Throw(std::string(name) + " is not set. Start the job with `tillite run --ps-lite`, or set DMLC_ROLE, "
		                          "DMLC_NUM_WORKER, DMLC_NUM_SERVER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT.");
	return text;
}

inline int NumberVariable(const char *name, int least, int most)
{
	std::string text = RequiredVariable(name);
	std::istringstream stream(text);
	int number = 0;
	char more = 0;

	if (!(stream >> number) || stream >> more || number < least || number > most)
		Throw(std::string(name) + " is \"" + text + "\", but must be a whole number from " +
		      std::to_string(least) + " to " + std::to_string(most) + '.');
	return number;
}

/** 0 if it names none. */
inline unsigned RolesNamed(const std::string &name)
{
	if (name == "worker")
		return TIL_PS_WORKER;
	if (name == "server")
		return TIL_PS_SERVER;
	if (name == "scheduler")
		return TIL_PS_SCHEDULER;
	return name == "joint" ? kJoint : 0;
}

inline unsigned RequiredRoles(const std::string &name)
{
	unsigned roles = RolesNamed(name);

	if (!roles)
		Throw("The role (DMLC_ROLE) is \"" + name + "\", but must be worker, server, scheduler or joint.");
	return roles;
}

inline int NodeId(unsigned role, int rank)
{
	return role == TIL_PS_SCHEDULER ? ps::kScheduler : 8 + 2 * rank + (role == TIL_PS_WORKER);
}

inline til_ps_role RoleOfNode(int id)
{
	if (id == ps::kScheduler)
		return TIL_PS_SCHEDULER;
	return id % 2 ? TIL_PS_WORKER : TIL_PS_SERVER;
}

inline int RankOfNode(int id)
{
	return std::max((id - 8) / 2, 0);
}

/** The job's nodes. In the ByteDance fork a process holds group_size instances of its role, each with an id. */
struct Layout {
	int workers = 0;
	int servers = 0;
	int group_size = 1;
	std::vector<ps::Range> key_ranges;
	std::unordered_map<int, std::vector<int>> members;

	static Layout FromEnvironment(bool fork_dialect)
	{
		Layout layout;

		layout.workers = NumberVariable("DMLC_NUM_WORKER", 1, 65535);
		layout.servers = NumberVariable("DMLC_NUM_SERVER", 0, 65535);
		if (fork_dialect && !Variable("DMLC_GROUP_SIZE").empty())
			layout.group_size = NumberVariable("DMLC_GROUP_SIZE", 1, 1024);
		for (int rank = 0; rank < layout.servers; rank++) {
			uint64_t width = ps::kMaxKey / layout.servers;

			layout.key_ranges.emplace_back(width * rank, width * (rank + 1));
		}
		layout.members[ps::kServerGroup];
		layout.Add(TIL_PS_WORKER, layout.workers * layout.group_size);
		layout.Add(TIL_PS_SERVER, layout.servers * layout.group_size);
		layout.Add(TIL_PS_SCHEDULER, 1);
		return layout;
	}

	int CallersIn(int group) const
	{
		return (group & ps::kWorkerGroup ? workers : 0) + (group & ps::kServerGroup ? servers : 0) +
		       (group & ps::kScheduler);
	}

private:
	void Add(int role, int count)
	{
		for (int rank = 0; rank < count; rank++) {
			int id = NodeId(role, rank);

			if (id > kEveryone)
				members[id].push_back(id);
			for (int group = 1; group <= kEveryone; group++) {
				if (group & role)
					members[group].push_back(id);
			}
		}
	}
};

using Settings = std::unique_ptr<til_settings, void (*)(til_settings *)>;

inline void Set(const Settings &settings, const char *name, const std::string &value, const char *origin)
{
	if (til_settings_set(settings.get(), name, value.c_str()))
		Throw(std::string(origin) + ": " + LastError());
}

inline void SetUnlessGiven(const Settings &settings, const char *name, const std::string &value, const char *origin)
{
	if (!value.empty() && !til_settings_given(settings.get(), name))
		Set(settings, name, value, origin);
}

inline std::string SchedulerAddress()
{
	std::string host = RequiredVariable("DMLC_PS_ROOT_URI");

	if (host.find(':') != std::string::npos && host[0] != '[')
		host = '[' + host + ']';
	return host + ':' + std::to_string(NumberVariable("DMLC_PS_ROOT_PORT", 1, 65535));
}

/** @p rank is the one to ask for, or -1. */
inline Settings SettingsFor(const Layout &layout, int rank)
{
	til_settings *loaded = nullptr;

	if (til_settings_load(nullptr, nullptr, &loaded))
		Throw(LastError());

	Settings settings(loaded, til_settings_free);

	Set(settings, "workers", std::to_string(layout.workers), "DMLC_NUM_WORKER");
	Set(settings, "servers", std::to_string(layout.servers), "DMLC_NUM_SERVER");
	Set(settings, "scheduler", SchedulerAddress(), "DMLC_PS_ROOT_URI");
	Set(settings, "scheduler-process", "on", "ps::Start");
	if (rank >= 0)
		Set(settings, "rank", std::to_string(rank), "The rank given to StartPS");
	SetUnlessGiven(settings, "interface", Variable("DMLC_INTERFACE"), "DMLC_INTERFACE");
	SetUnlessGiven(settings, "scheduler-listen", ps::GetEnv("DMLC_USE_KUBERNETES", 0) ? "0.0.0.0" : "",
	               "DMLC_USE_KUBERNETES");
	SetUnlessGiven(settings, "log-level", ps::GetEnv("PS_VERBOSE", 0) > 1 ? "debug" : "", "PS_VERBOSE");
	SetUnlessGiven(settings, "elastic", ps::GetEnv("PS_HEARTBEAT_TIMEOUT", 0) > 0 ? "on" : "",
	               "PS_HEARTBEAT_TIMEOUT");
	// It has no setting, and may have come from Environment::Init.
	if (!Variable("DMLC_NODE_HOST").empty())
		setenv("DMLC_NODE_HOST", Variable("DMLC_NODE_HOST").c_str(), 1);
	return settings;
}

} // namespace til_lite

#endif

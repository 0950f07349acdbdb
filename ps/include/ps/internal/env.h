/** @file The environment, with a program's own entries laid over it. */
#ifndef PS_INTERNAL_ENV_H_
#define PS_INTERNAL_ENV_H_

#include <cstdlib>
#include <string>
#include <unordered_map>

namespace ps
{

class Environment
{
public:
	static Environment *Get()
	{
		static Environment *const instance = new Environment;
		return instance;
	}
	static Environment *Init(const std::unordered_map<std::string, std::string> &entries)
	{
		for (const auto &entry : entries)
			Get()->entries_[entry.first] = entry.second;
		return Get();
	}
	/** Null if it is not set. */
	const char *find(const char *name) const
	{
		auto entry = entries_.find(name);
		return entry == entries_.end() ? std::getenv(name) : entry->second.c_str();
	}

private:
	std::unordered_map<std::string, std::string> entries_;
};

template <class V> V GetEnv(const char *name, V fallback)
{
	const char *text = Environment::Get()->find(name);
	return text ? V(text) : fallback;
}

inline int GetEnv(const char *name, int fallback)
{
	const char *text = Environment::Get()->find(name);
	return text ? static_cast<int>(std::strtol(text, nullptr, 10)) : fallback;
}

} // namespace ps

#endif

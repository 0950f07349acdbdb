/** @file The CHECK and LOG macros that come with ps-lite. The guard is dmlc-core's, so either may be included first. */
#ifndef DMLC_LOGGING_H_
#define DMLC_LOGGING_H_

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#ifndef DMLC_LOG_FATAL_THROW
#define DMLC_LOG_FATAL_THROW 1
#endif

namespace dmlc
{

struct Error : std::runtime_error {
	explicit Error(const std::string &what) : std::runtime_error(what)
	{
	}
};

inline void InitLogging(const char * /*argv0*/)
{
}

class LogLine
{
public:
	LogLine(const char *file, int line)
	{
		std::time_t now = std::time(nullptr);
		std::tm local = {};
		char clock[16] = "";

		localtime_r(&now, &local);
		std::strftime(clock, sizeof(clock), "[%H:%M:%S] ", &local);
		text_ << clock << file << ':' << line << ": ";
	}
	std::ostream &stream()
	{
		return text_;
	}

protected:
	/** In one piece, so that the lines of several threads and processes do not mix. */
	std::string Write()
	{
		std::cerr << text_.str() + '\n';
		return text_.str();
	}

private:
	std::ostringstream text_;
};

struct LogMessage : LogLine {
	using LogLine::LogLine;
	~LogMessage()
	{
		Write();
	}
};

struct LogMessageFatal : LogLine {
	using LogLine::LogLine;
	__attribute__((noreturn)) ~LogMessageFatal() noexcept(false)
	{
#if DMLC_LOG_FATAL_THROW
		throw Error(Write());
#else
		Write();
		std::abort();
#endif
	}
};

/** Turns a chain of << into a void expression. */
struct LogMessageVoidify {
	void operator&(std::ostream & /*stream*/)
	{
	}
};

template <class Pointer> Pointer CheckNotNull(const char *file, int line, const char *text, Pointer &&pointer)
{
	if (pointer == nullptr)
		LogMessageFatal(file, line).stream() << "Check failed: " << text << " is null";
	return std::forward<Pointer>(pointer);
}

} // namespace dmlc

// Programs compare signed with unsigned in CHECK_EQ, which GCC then lets pass without a warning.
#pragma GCC system_header

#define DMLC_LOG_AT_INFO ::dmlc::LogMessage(__FILE__, __LINE__).stream()
#define DMLC_LOG_AT_WARNING DMLC_LOG_AT_INFO
#define DMLC_LOG_AT_ERROR DMLC_LOG_AT_INFO
#define DMLC_LOG_AT_FATAL ::dmlc::LogMessageFatal(__FILE__, __LINE__).stream()
#define DMLC_LOG_AT_QFATAL DMLC_LOG_AT_FATAL
#define DMLC_LOG_WHEN(condition, stream) !(condition) ? (void)0 : ::dmlc::LogMessageVoidify() & stream

#define LOG(severity) DMLC_LOG_AT_##severity
#define LOG_IF(severity, condition) DMLC_LOG_WHEN(condition, DMLC_LOG_AT_##severity)
#define LOG_EVERY_N(severity, n) DMLC_LOG_AT_##severity
#define VLOG(level) DMLC_LOG_AT_INFO
#define LG DMLC_LOG_AT_INFO

// The body never returns, so this is an `if` that cannot capture the caller's `else`.
#define CHECK(condition)                                                                                               \
	while (!(condition))                                                                                           \
	DMLC_LOG_AT_FATAL << "Check failed: " #condition " "
#define CHECK_EQ(a, b) CHECK((a) == (b))
#define CHECK_NE(a, b) CHECK((a) != (b))
#define CHECK_LT(a, b) CHECK((a) < (b))
#define CHECK_LE(a, b) CHECK((a) <= (b))
#define CHECK_GT(a, b) CHECK((a) > (b))
#define CHECK_GE(a, b) CHECK((a) >= (b))
#define CHECK_NOTNULL(pointer) ::dmlc::CheckNotNull(__FILE__, __LINE__, #pointer, (pointer))

#ifdef NDEBUG
#define DMLC_LOG_AT_DFATAL DMLC_LOG_AT_ERROR
#define DMLC_DEBUGGING false
#else
#define DMLC_LOG_AT_DFATAL DMLC_LOG_AT_FATAL
#define DMLC_DEBUGGING true
#endif

#define DLOG(severity) DMLC_LOG_WHEN(DMLC_DEBUGGING, DMLC_LOG_AT_##severity)
#define DLOG_IF(severity, condition) DMLC_LOG_WHEN(DMLC_DEBUGGING && (condition), DMLC_LOG_AT_##severity)
#define DCHECK(condition)                                                                                              \
	while (DMLC_DEBUGGING && !(condition))                                                                         \
	DMLC_LOG_AT_FATAL << "Check failed: " #condition " "
#define DCHECK_EQ(a, b) DCHECK((a) == (b))
#define DCHECK_NE(a, b) DCHECK((a) != (b))
#define DCHECK_LT(a, b) DCHECK((a) < (b))
#define DCHECK_LE(a, b) DCHECK((a) <= (b))
#define DCHECK_GT(a, b) DCHECK((a) > (b))
#define DCHECK_GE(a, b) DCHECK((a) >= (b))

#endif

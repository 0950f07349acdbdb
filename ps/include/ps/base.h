/** @file The ps-lite interface: keys, node groups, and the standard headers that its programs count on. */
#ifndef PS_BASE_H_
#define PS_BASE_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <cerrno>
#include <chrono>
#include <cinttypes>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <mutex>
#include <queue>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <dmlc/logging.h>
#include <ps/internal/env.h>

#define LL LOG(ERROR)

namespace ps
{

#if defined(USE_KEY32) && USE_KEY32
using Key = uint32_t;
#else
using Key = uint64_t;
#endif

static const Key kMaxKey = std::numeric_limits<Key>::max();

/** Any sum of these names the union. */
static const int kScheduler = 1;
static const int kServerGroup = 2;
static const int kWorkerGroup = 4;

} // namespace ps

#endif

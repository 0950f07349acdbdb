/** @file Containers for requests, which allocate nothing in the usual case: one request, to one server. */
#ifndef PS_INTERNAL_REQUESTS_H_
#define PS_INTERNAL_REQUESTS_H_

#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

namespace til_lite
{

struct Request {
	virtual ~Request() = default;

	int timestamp = 0;
	bool is_command = false;
	bool by_mail = false; /**< Then no poll loop is involved, and a waiter sleeps. */
	std::atomic<size_t> unanswered{0};
};

class OpenRequests
{
public:
	bool empty() const
	{
		return !first_ && others_.empty();
	}
	void Add(std::unique_ptr<Request> request)
	{
		int timestamp = request->timestamp;

		if (first_)
			others_.emplace(timestamp, std::move(request));
		else
			first_ = std::move(request);
	}
	/** Null if it is not open. */
	Request *Find(int timestamp) const
	{
		if (first_ && first_->timestamp == timestamp)
			return first_.get();

		auto entry = others_.find(timestamp);

		return entry == others_.end() ? nullptr : entry->second.get();
	}
	/** It must be open. */
	std::unique_ptr<Request> Take(int timestamp)
	{
		if (first_ && first_->timestamp == timestamp)
			return std::move(first_);

		auto entry = others_.find(timestamp);
		std::unique_ptr<Request> request = std::move(entry->second);

		others_.erase(entry);
		return request;
	}

private:
	std::unique_ptr<Request> first_;
	std::unordered_map<int, std::unique_ptr<Request>> others_;
};

/** A vector with room for one element of its own. */
template <class T> class OneOrMore
{
public:
	T *begin()
	{
		return size_ > 1 ? more_.data() : &one_;
	}
	T *end()
	{
		return begin() + size_;
	}
	size_t size() const
	{
		return size_;
	}
	/** @return A new last element, all zeros. Earlier ones may have moved. */
	T &Append()
	{
		if (size_ == 1)
			more_.push_back(one_);
		if (size_)
			more_.emplace_back();
		return ++size_ > 1 ? more_.back() : one_;
	}

private:
	size_t size_ = 0;
	T one_ = {};
	std::vector<T> more_;
};

} // namespace til_lite

#endif

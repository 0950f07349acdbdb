/** @file The ps-lite interface: a reference-counted view of an array. It needs no library. */
#ifndef PS_SARRAY_H_
#define PS_SARRAY_H_

#include <ps/range.h>

namespace ps
{

enum DeviceType {
	UNK,
	CPU,
	GPU
};

/** Copying and assigning share the bytes. */
template <class V> class SArray
{
public:
	SArray() = default;
	explicit SArray(size_t size, V value = V())
	{
		resize(size, value);
	}
	/** Wrap the caller's memory, which the last reference delete[]s if it is @p deletable. */
	SArray(V *data, size_t size, bool deletable = false) : size_(size), capacity_(size)
	{
		if (deletable)
			ptr_.reset(data, std::default_delete<V[]>());
		else
			ptr_.reset(data, [](V *) {});
	}
	SArray(V *data, size_t size, DeviceType source_type, int source_id, DeviceType destination_type,
	       int destination_id, bool deletable = false)
	    : SArray(data, size, deletable)
	{
		SetDevices(source_type, source_id, destination_type, destination_id);
	}
	/** View memory that @p owner keeps alive. Not in ps-lite. */
	template <class Owner>
	SArray(const std::shared_ptr<Owner> &owner, V *data, size_t size)
	    : size_(size), capacity_(size), ptr_(owner, data)
	{
	}
	explicit SArray(const std::vector<V> &values)
	{
		CopyFrom(values.data(), values.size());
	}
	explicit SArray(const std::shared_ptr<std::vector<V>> &values) : SArray(values, values->data(), values->size())
	{
	}
	/** See the same bytes as another type. */
	template <class W> explicit SArray(const SArray<W> &other)
	{
		*this = other;
	}
	template <class W> SArray(const std::initializer_list<W> &values)
	{
		CopyFrom(values.begin(), values.end());
	}
	// Declared so that there is no move, which would leave a size without its storage.
	SArray(const SArray &) = default;
	SArray &operator=(const SArray &) = default;
	~SArray() = default;

	template <class W> SArray &operator=(const SArray<W> &other)
	{
		size_t bytes = other.size() * sizeof(W);

		CHECK(bytes % sizeof(V) == 0) << bytes << " bytes do not divide into elements of " << sizeof(V);
		size_ = bytes / sizeof(V);
		capacity_ = other.capacity() * sizeof(W) / sizeof(V);
		ptr_ = std::shared_ptr<V>(other.ptr(), reinterpret_cast<V *>(other.data()));
		SetDevices(other.src_device_type_, other.src_device_id_, other.dst_device_type_, other.dst_device_id_);
		return *this;
	}
	template <class W> SArray &operator=(const std::initializer_list<W> &values)
	{
		CopyFrom(values.begin(), values.end());
		return *this;
	}

	/** In place if the capacity allows, so copying into a segment writes to its parent. */
	void CopyFrom(const V *values, size_t size)
	{
		std::shared_ptr<V> perhaps_the_source = ptr_;

		if (size > capacity_)
			Allocate(size);
		size_ = size;
		if (size)
			std::memmove(static_cast<void *>(data()), values, size * sizeof(V));
	}
	void CopyFrom(const SArray<V> &other)
	{
		CopyFrom(other.data(), other.size());
	}
	/** Into fresh storage. */
	template <class Iterator> void CopyFrom(const Iterator &first, const Iterator &last)
	{
		std::shared_ptr<V> perhaps_the_source = ptr_;

		size_ = static_cast<size_t>(std::distance(first, last));
		Allocate(size_);
		std::copy(first, last, data());
	}

	template <class Deleter>
	void reset(V *data, size_t size, Deleter deleter, DeviceType source_type = CPU, int source_id = 0,
	           DeviceType destination_type = CPU, int destination_id = 0)
	{
		ptr_.reset(data, deleter);
		size_ = capacity_ = size;
		SetDevices(source_type, source_id, destination_type, destination_id);
	}
	/** Beyond the capacity, this view alone moves to new storage. */
	void reserve(size_t capacity)
	{
		if (capacity <= capacity_)
			return;

		std::shared_ptr<V> old = ptr_;

		Allocate(capacity);
		std::copy(old.get(), old.get() + size_, data());
	}
	void resize(size_t size, V value = V())
	{
		reserve(size);
		if (size > size_)
			std::fill(data() + size_, data() + size, value);
		size_ = size;
	}
	void clear()
	{
		ptr_.reset();
		size_ = capacity_ = 0;
	}

	/** Not in ps-lite. */
	void swap(SArray &other) noexcept
	{
		std::swap(size_, other.size_);
		std::swap(capacity_, other.capacity_);
		ptr_.swap(other.ptr_);
		std::swap(src_device_type_, other.src_device_type_);
		std::swap(src_device_id_, other.src_device_id_);
		std::swap(dst_device_type_, other.dst_device_type_);
		std::swap(dst_device_id_, other.dst_device_id_);
	}

	SArray segment(size_t begin, size_t end) const
	{
		CHECK(begin <= end && end <= size_) << "no segment [" << begin << ", " << end << ") in " << size_;

		SArray part(ptr_, data() + begin, end - begin);

		part.SetDevices(src_device_type_, src_device_id_, dst_device_type_, dst_device_id_);
		return part;
	}

	size_t size() const
	{
		return size_;
	}
	size_t capacity() const
	{
		return capacity_;
	}
	bool empty() const
	{
		return size_ == 0;
	}
	V *data() const
	{
		return ptr_.get();
	}
	std::shared_ptr<V> &ptr()
	{
		return ptr_;
	}
	const std::shared_ptr<V> &ptr() const
	{
		return ptr_;
	}
	V *begin()
	{
		return data();
	}
	const V *begin() const
	{
		return data();
	}
	V *end()
	{
		return data() + size_;
	}
	const V *end() const
	{
		return data() + size_;
	}
	V &operator[](size_t index)
	{
		return data()[index];
	}
	const V &operator[](size_t index) const
	{
		return data()[index];
	}
	V front() const
	{
		CHECK(!empty());
		return data()[0];
	}
	V back() const
	{
		CHECK(!empty());
		return data()[size_ - 1];
	}

	void push_back(V value)
	{
		Grow(1);
		data()[size_++] = value;
	}
	void pop_back()
	{
		if (size_)
			size_--;
	}
	void append(const SArray<V> &other)
	{
		Grow(other.size());
		std::copy(other.begin(), other.end(), end());
		size_ += other.size();
	}

	std::string DebugString() const
	{
		static const char *const names[] = {"UNK", "CPU", "GPU"};
		std::ostringstream text;

		text << "[data=" << static_cast<const void *>(data()) << " size=" << size_ << ' '
		     << names[src_device_type_] << '(' << src_device_id_ << ")->" << names[dst_device_type_] << '('
		     << dst_device_id_ << ")]";
		return text.str();
	}

	// The ByteDance fork's labels. They travel with a request's values, and mean nothing to the transport.
	DeviceType src_device_type_ = CPU;
	int src_device_id_ = 0;
	DeviceType dst_device_type_ = CPU;
	int dst_device_id_ = 0;

private:
	void SetDevices(DeviceType source_type, int source_id, DeviceType destination_type, int destination_id)
	{
		src_device_type_ = source_type;
		src_device_id_ = source_id;
		dst_device_type_ = destination_type;
		dst_device_id_ = destination_id;
	}
	void Allocate(size_t capacity)
	{
		ptr_.reset(new V[capacity], std::default_delete<V[]>());
		capacity_ = capacity;
	}
	void Grow(size_t more)
	{
		if (size_ + more > capacity_)
			reserve(std::max(size_ + more, 2 * size_ + 4));
	}

	size_t size_ = 0;
	size_t capacity_ = 0;
	std::shared_ptr<V> ptr_;
};

/** The indices of the values in [lower, upper) of a sorted array. */
template <class V> Range FindRange(const SArray<V> &sorted, V lower, V upper)
{
	if (upper <= lower)
		return Range(0, 0);

	const V *first = std::lower_bound(sorted.begin(), sorted.end(), lower);
	const V *last = std::lower_bound(first, sorted.end(), upper);

	return Range(first - sorted.begin(), last - sorted.begin());
}

/** The count, then the elements: only the first and last @p shown of a long array. */
template <class V> std::string DebugStr(const V *data, int count, int shown = 5)
{
	bool abridged = count >= 2 * shown;
	std::ostringstream text;

	text << '[' << count << "]: ";
	for (int i = 0; i < (abridged ? shown : count); i++)
		text << data[i] << ' ';
	if (abridged) {
		text << "... ";
		for (int i = count - shown; i < count; i++)
			text << data[i] << ' ';
	}
	return text.str();
}

template <class V> std::ostream &operator<<(std::ostream &stream, const SArray<V> &array)
{
	return stream << DebugStr(array.data(), static_cast<int>(array.size()));
}

} // namespace ps

#endif

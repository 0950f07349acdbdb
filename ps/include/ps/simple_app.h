/** @file The ps-lite interface: commands, an int and a string, between any nodes. */
#ifndef PS_SIMPLE_APP_H_
#define PS_SIMPLE_APP_H_

#include <ps/internal/endpoint.h>
#include <ps/sarray.h>

namespace til_lite
{

/** A KVWorker's command to one server. It travels as a call, so that it keeps its order with pushes and pulls. */
struct CommandCall {
	std::shared_ptr<Endpoint> endpoint;
	int server_node;
	Envelope envelope;
	std::string body;
	til_ps_message reply;

	static void Start(til_ps *ps, CommandCall command)
	{
		std::unique_ptr<CommandCall> call(new CommandCall(std::move(command)));
		til_ps_message message = {};

		message.parts[kHead] = PartOf(&call->envelope, 1);
		message.parts[kValues] = PartOf(call->body.data(), call->body.size());
		Call(ps, RankOfNode(call->server_node) / Session::Get().layout.group_size, message, &call->reply, 0,
		     Done, call.get());
		static_cast<void>(call.release());
	}
	static void Done(void *context, int status) noexcept
	{
		std::unique_ptr<CommandCall> call(static_cast<CommandCall *>(context));

		if (status == 0) {
			call->envelope.sender = call->server_node;
			call->endpoint->PostAnswer({call->envelope, nullptr, BodyOf(call->reply), 0});
			for (const til_ps_part &part : call->reply.parts)
				std::free(part.data);
		} else {
			CallFailed(status);
		}
	}
};

} // namespace til_lite

namespace ps
{

struct SimpleData {
	int head;
	std::string body;
	int sender; /**< A node id. */
	int timestamp;
	int customer_id;
};

class Customer
{
public:
	Customer(int app_id, int customer_id) : app_id_(app_id), customer_id_(customer_id)
	{
	}
	int app_id() const
	{
		return app_id_;
	}
	int customer_id() const
	{
		return customer_id_;
	}

private:
	int app_id_;
	int customer_id_;
};

class SimpleApp
{
public:
	using Handle = std::function<void(const SimpleData &received, SimpleApp *app)>;

	explicit SimpleApp(int app_id, int customer_id, Postoffice *postoffice = Postoffice::Get())
	    : til_endpoint_(std::make_shared<til_lite::Endpoint>(app_id, customer_id, CHECK_NOTNULL(postoffice))),
	      til_customer_(app_id, customer_id)
	{
		til_endpoint_->Open(Adapt([](const SimpleData &request, SimpleApp *app) { app->Response(request); }));
	}
	/** From before customer ids. The app id serves as one, as it does on servers, so that every role reaches it. */
	explicit SimpleApp(int app_id) : SimpleApp(app_id, app_id)
	{
	}
	SimpleApp(const SimpleApp &) = delete;
	SimpleApp &operator=(const SimpleApp &) = delete;
	virtual ~SimpleApp()
	{
		if (!til_endpoint_->closed)
			til_endpoint_->Close();
	}

	/** Send to a node or a group. @return A timestamp, which is finished once every addressee has answered. */
	virtual int Request(int head, const std::string &body, int recv_id)
	{
		til_lite::Session::Guard guard;

		if (!guard.InJob())
			return -1;

		std::vector<int> nodes = Recipients(recv_id);
		std::unique_ptr<til_lite::Request> request(new til_lite::Request);

		request->is_command = true;
		request->by_mail = std::none_of(nodes.begin(), nodes.end(), [this](int node) { return Calls(node); });
		request->unanswered = nodes.size();

		int timestamp = til_endpoint_->Begin(std::move(request));

		if (nodes.empty())
			til_endpoint_->Finish(timestamp, false);
		for (int node : nodes) {
			til_lite::Envelope envelope = EnvelopeTo(node, til_lite::kCommand, timestamp, head);

			if (Calls(node))
				til_lite::CommandCall::Start(guard.ps, {til_endpoint_, node, envelope, body, {}});
			else
				til_lite::Mail(guard.ps, node, envelope, body);
		}
		return timestamp;
	}
	virtual void Wait(int timestamp)
	{
		til_endpoint_->Wait(timestamp);
	}
// KVServer hides these on purpose. gcc 13 and later report that here, and clang there.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"
	virtual void Response(const SimpleData &request, const std::string &body = "")
	{
		til_lite::Session::Guard guard;
		til_lite::Kind kind;
		til_ps_incoming *call =
		        til_endpoint_->mailbox->TakeCall(request.sender, request.customer_id, request.timestamp, &kind);

		if (call) {
			til_ps_message reply = {};

			reply.parts[til_lite::kValues] = til_lite::PartOf(body.data(), body.size());
			til_ps_reply(call, &reply, nullptr, nullptr);
		} else if (guard.ps) {
			til_lite::Envelope envelope =
			        EnvelopeTo(request.sender, til_lite::kAnswer, request.timestamp, request.head);

			envelope.customer = request.customer_id;
			til_lite::Mail(guard.ps, request.sender, envelope, body);
		}
	}

	virtual void set_request_handle(const Handle &handle)
	{
		CHECK(handle) << "The request handle is empty.";
		til_endpoint_->mailbox->SetCommandHandler(Adapt(handle));
	}
#pragma GCC diagnostic pop
	virtual void set_response_handle(const Handle &handle)
	{
		CHECK(handle) << "The response handle is empty.";
		til_endpoint_->OnAnswer(Adapt(handle));
	}
	virtual Customer *get_customer()
	{
		return &til_customer_;
	}

protected:
	// Prefixed, because programs derive from these classes.
	std::shared_ptr<til_lite::Endpoint> til_endpoint_;
	bool til_calls_servers_ = false;

private:
	std::function<void(const til_lite::Message &)> Adapt(const Handle &handle)
	{
		// Shared, so that a functor's state is one however often the wrapper is copied.
		auto shared = std::make_shared<Handle>(handle);

		return [this, shared](const til_lite::Message &message) {
			const til_lite::Envelope &envelope = message.envelope;

			(*shared)({envelope.command, message.body, envelope.sender, envelope.timestamp,
			           envelope.customer},
			          this);
		};
	}
	bool Calls(int node) const
	{
		return til_calls_servers_ && til_lite::RoleOfNode(node) == TIL_PS_SERVER &&
		       til_endpoint_->role() == TIL_PS_WORKER;
	}
	til_lite::Envelope EnvelopeTo(int node, til_lite::Kind kind, int timestamp, int head) const
	{
		til_lite::Envelope envelope =
		        til_endpoint_->EnvelopeTo(til_lite::RoleOfNode(node), kind, timestamp, head);

		envelope.to_instance = til_lite::RankOfNode(node) % Postoffice::Get()->group_size();
		return envelope;
	}
	/** Of a group: each process once, at this object's instance. */
	std::vector<int> Recipients(int recv_id) const
	{
		const til_lite::Session &session = til_lite::Session::Get();
		std::vector<int> nodes = Postoffice::Get()->GetNodeIDs(recv_id);
		auto is_surplus = [&](int node) {
			int rank = til_lite::RankOfNode(node);
			int size = session.layout.group_size;

			if (node == kScheduler || node == recv_id)
				return false;
			return rank % size != til_endpoint_->address().instance ||
			       (til_lite::RoleOfNode(node) == TIL_PS_WORKER && rank / size >= session.worker_processes);
		};

		nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_surplus), nodes.end());
		return nodes;
	}

	Customer til_customer_;
};

} // namespace ps

#endif

stack_sources += files(
  'acks.c', 'completer.c', 'congestion.c', 'counters.c', 'cq.c', 'dcqcn.c', 'events.c', 'failure.c', 'hello.c', 'hold.c',
  'memory.c', 'modify.c', 'path.c', 'post.c', 'qp.c', 'receive_queue.c', 'requests.c', 'responder.c', 'responses.c',
  'retry.c', 'scoreboard.c', 'ud.c', 'zero_copy.c',
)

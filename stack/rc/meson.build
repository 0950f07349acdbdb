stack_sources += files(
  'acks.c', 'answers.c', 'completer.c', 'congestion.c', 'cq.c', 'dcqcn.c', 'events.c', 'failure.c', 'hold.c',
  'memory.c', 'modify.c', 'path.c', 'post.c', 'qp.c', 'receive_queue.c', 'requests.c', 'responder.c', 'retry.c',
  'scoreboard.c', 'ud.c',
)

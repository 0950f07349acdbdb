test('net',
  executable('test-net', 'address.c', 'crc.c', 'neighbours.c', dependencies: [stack_internal_dep, criterion]),
  suite: 'unit',
  timeout: 120,
)

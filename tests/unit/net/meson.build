test('net', executable('test-net', 'address.c', 'crc.c', dependencies: [stack_internal_dep, criterion]), suite: 'unit')

-- Wireshark dissector for tillite's parameter-server messages, which ps/protocol/message.h lays out.
-- Use it with `tshark -X lua_script:tillite.lua`, or copy it to ~/.local/lib/wireshark/plugins/.

local tillite = Proto("tillite", "tillite parameter server")

local MAGIC, HEAD_BYTES, SERIAL_BYTES = 0xb5, 32, 8
local DENSE, ROWS, RATE, COLLECTIVE, CALL, PUT, TAKE, REPLY, MORE, WAITING = 1, 2, 3, 4, 5, 6, 7, 0x80, 0x81, 0x82
local READ, DELETE, COUNT, LIST, IMPORT, FORGET, LEAVE, PAUSE = 16, 17, 18, 19, 20, 21, 22, 0x83
local PUSH, PULL, SET, STREAMED, WINDOW, PARTS, ROUND, AFTER_PUSH = 1, 2, 4, 8, 16, 32, 64, 128

local operations = {
    [DENSE] = "dense", [ROWS] = "rows", [RATE] = "rate", [COLLECTIVE] = "collective", [CALL] = "call",
    [PUT] = "put", [TAKE] = "take", [REPLY] = "reply", [MORE] = "more", [WAITING] = "waiting",
    [READ] = "read", [DELETE] = "delete", [COUNT] = "count", [LIST] = "list", [IMPORT] = "import",
    [FORGET] = "forget", [LEAVE] = "leave", [PAUSE] = "pause",
}
local targets = {
    [DENSE] = "table", [ROWS] = "table", [RATE] = "table", [COLLECTIVE] = "number", [CALL] = "service",
    [PUT] = "to", [TAKE] = "from",
    [READ] = "table", [DELETE] = "table", [COUNT] = "table", [LIST] = "table", [IMPORT] = "table",
}
local collectives = { [0] = "allreduce", "broadcast", "allgather", "reduce", "reduce-scatter", "gather", "scatter",
    "all-to-all", "barrier", "pair" }
-- The opcodes that begin a SEND: first, only, and only with immediate data.
local starts_send = { [0x00] = true, [0x04] = true, [0x05] = true }

local fields = {
    op = ProtoField.uint8("tillite.op", "Operation", base.DEC, operations),
    flags = ProtoField.uint8("tillite.flags", "Flags", base.HEX),
    push = ProtoField.bool("tillite.push", "Push", 8, nil, PUSH),
    pull = ProtoField.bool("tillite.pull", "Pull", 8, nil, PULL),
    set = ProtoField.bool("tillite.set", "Set", 8, nil, SET),
    streamed = ProtoField.bool("tillite.streamed", "Body follows in RDMA WRITEs", 8, nil, STREAMED),
    has_window = ProtoField.bool("tillite.has_window", "Names a window", 8, nil, WINDOW),
    has_parts = ProtoField.bool("tillite.has_parts", "Has parts", 8, nil, PARTS),
    names_round = ProtoField.bool("tillite.names_round", "Names the round of its values", 8, nil, ROUND),
    after_push = ProtoField.bool("tillite.after_push", "Second half of a push-pull", 8, nil, AFTER_PUSH),
    status = ProtoField.uint8("tillite.status", "Status (errno)"),
    request = ProtoField.uint32("tillite.request", "Request", base.HEX),
    target = ProtoField.uint32("tillite.target", "Target"),
    round = ProtoField.uint32("tillite.round", "Round"),
    bytes = ProtoField.uint64("tillite.bytes", "Bytes of body"),
    count = ProtoField.uint64("tillite.count", "Count"),
    rate = ProtoField.double("tillite.rate", "Learning rate"),
    address = ProtoField.uint64("tillite.window.address", "Window address", base.HEX),
    rkey = ProtoField.uint32("tillite.window.rkey", "Window key", base.HEX),
    length = ProtoField.uint64("tillite.collective.length", "Length of the result"),
    kind = ProtoField.uint8("tillite.collective.kind", "Collective", base.DEC, collectives),
    type = ProtoField.uint8("tillite.collective.type", "Element type"),
    reduction = ProtoField.uint8("tillite.collective.reduction", "Reduction"),
    root = ProtoField.uint32("tillite.collective.root", "Root"),
    part = ProtoField.uint64("tillite.part", "Bytes of part"),
    serial = ProtoField.uint64("tillite.serial", "Serial number"),
    sentence = ProtoField.string("tillite.sentence", "Error message"),
    body = ProtoField.bytes("tillite.body", "Body"),
}
tillite.fields = fields

local opcode = Field.new("infiniband.bth.opcode")

local function has(flags, flag)
    return math.floor(flags / flag) % 2 == 1
end

local function add_head(tree, buffer, op)
    tree:add(fields.op, buffer(1, 1))
    local flags = tree:add(fields.flags, buffer(2, 1))
    for _, name in ipairs({ "push", "pull", "set", "streamed", "has_window", "has_parts", "names_round", "after_push" }) do
        flags:add(fields[name], buffer(2, 1))
    end
    tree:add(fields.status, buffer(3, 1))
    tree:add_le(fields.request, buffer(12, 4))
    tree:add_le(fields.target, buffer(4, 4))
    tree:add_le(fields.round, buffer(8, 4))
    tree:add_le(fields.bytes, buffer(16, 8))
    tree:add_le(op == RATE and fields.rate or fields.count, buffer(24, 8))
end

-- Returns where the body starts. A short snap length may have cut the extensions off.
local function add_extensions(tree, buffer, op, flags)
    local at = HEAD_BYTES
    local function extension(size, layout)
        if at + size <= buffer:len() then
            for _, member in ipairs(layout) do
                tree:add_le(fields[member[1]], buffer(at + member[2], member[3]))
            end
        end
        at = at + size
    end
    if has(flags, WINDOW) then
        extension(16, { { "address", 0, 8 }, { "rkey", 8, 4 } })
    end
    if op == COLLECTIVE then
        extension(72, { { "length", 0, 8 }, { "kind", 8, 1 }, { "type", 9, 1 }, { "reduction", 10, 1 }, { "root", 12, 4 } })
    end
    if has(flags, PARTS) then
        extension(32, { { "part", 0, 8 }, { "part", 8, 8 }, { "part", 16, 8 }, { "part", 24, 8 } })
    end
    return at
end

local function summary(buffer, op, flags)
    local words = { operations[op] }
    local function say(format, value)
        words[#words + 1] = format:format(value)
    end
    if op == DENSE or op == ROWS or op == READ then
        local verb = has(flags, SET) and "set" or has(flags, PUSH) and "push" or nil
        say("%s", verb and has(flags, PULL) and verb .. "-pull" or verb or "pull")
    end
    say("#%08x", buffer(12, 4):le_uint())
    if targets[op] then
        say(targets[op] .. " %.0f", buffer(4, 4):le_uint())
    end
    if op == DENSE or op == ROWS or op == READ then
        say("round %.0f", buffer(8, 4):le_uint())
    end
    if op == ROWS or op == READ then
        say("%s ids", tostring(buffer(24, 8):le_uint64()))
    end
    say("%s bytes", tostring(buffer(16, 8):le_uint64()))
    if buffer(3, 1):uint() ~= 0 then
        say("failed with errno %d", buffer(3, 1):uint())
    end
    return table.concat(words, " ")
end

local function starts_message(buffer, at)
    return buffer:len() - at >= HEAD_BYTES and buffer(at, 1):uint() == MAGIC and operations[buffer(at + 1, 1):uint()]
end

-- In a job with replicas a request ends its extensions with a serial number. No flag says so, but without one the
-- message would stop short of both the next message and the packet's end. A SEND of several packets cannot be judged.
local function has_serial(buffer, op, size)
    return op < REPLY and buffer:reported_len() - size >= SERIAL_BYTES and size + SERIAL_BYTES <= buffer:len() and
        not starts_message(buffer, size) and
        (buffer:reported_len() - size < 2 * SERIAL_BYTES or starts_message(buffer, size + SERIAL_BYTES))
end

-- Returns the message's summary and its size.
local function add_message(root, buffer)
    local op, flags = buffer(1, 1):uint(), buffer(2, 1):uint()
    local text = summary(buffer, op, flags)
    local tree = root:add(tillite, buffer(), "tillite: " .. text)
    add_head(tree, buffer, op)
    local at = add_extensions(tree, buffer, op, flags)
    local is_elsewhere = has(flags, STREAMED) or (op == REPLY and has(flags, WINDOW))
    local body_bytes = is_elsewhere and 0 or buffer(16, 8):le_uint64():tonumber()
    if has_serial(buffer, op, at + body_bytes) then
        tree:add_le(fields.serial, buffer(at, SERIAL_BYTES))
        at = at + SERIAL_BYTES
    end
    local length = math.min(buffer:len() - at, body_bytes)
    if length <= 0 then
        return text, at
    end
    local in_words = op == WAITING or buffer(3, 1):uint() ~= 0
    tree:add(in_words and fields.sentence or fields.body, buffer(at, length))
    return text, at + length
end

local function dissect(buffer, pinfo, root)
    local bth = opcode()
    if not bth or not starts_send[bth.value] or not starts_message(buffer, 0) then
        return false
    end
    local texts, at = {}, 0
    while starts_message(buffer, at) do
        local text, size = add_message(root, buffer(at):tvb())
        texts[#texts + 1] = text
        at = at + size
    end
    pinfo.cols.protocol = "tillite"
    pinfo.cols.info = table.concat(texts, "; ")
    pinfo.cols.info:fence()
    return true
end

tillite:register_heuristic("infiniband.payload", dissect)

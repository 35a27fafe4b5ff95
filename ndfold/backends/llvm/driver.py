"""The fixed part of the native code. Each function has a kernel's signature."""

from ndfold import system

# Calls each kernel in a table of (address, argument count, arguments...) that ends with 0, so
# that all the sweeps of a block cost one release of the GIL.
_DRIVE = """
define void @drive(ptr %table, ptr %bases) nounwind {
entry:
  br label %next
next:
  %row = phi ptr [%table, %entry], [%following, %call]
  %kernel = load ptr, ptr %row
  %done = icmp eq ptr %kernel, null
  br i1 %done, label %end, label %call
call:
  %count_at = getelementptr i64, ptr %row, i64 1
  %count = load i64, ptr %count_at
  %arguments = getelementptr i64, ptr %row, i64 2
  call void %kernel(ptr %arguments, ptr %bases)
  %following = getelementptr i64, ptr %arguments, i64 %count
  br label %next
end:
  ret void
}
"""

# Drives another table. Its arguments are that table, a count, and a place for each of its bases.
_RUN_AT = """
define void @run_at(ptr %arguments, ptr %outer) nounwind {
entry:
  %head = load {ptr, i64}, ptr %arguments
  %table = extractvalue {ptr, i64} %head, 0
  %count = extractvalue {ptr, i64} %head, 1
  %bases = alloca i64, i64 %count
  br label %next
next:
  %i = phi i64 [0, %entry], [%following, %next]
  %following = add i64 %i, 1
  %place_at = getelementptr {i64, i64}, ptr %arguments, i64 %following
  %place = load {i64, i64}, ptr %place_at
  %base = extractvalue {i64, i64} %place, 0
  %offset = extractvalue {i64, i64} %place, 1
  %origin_at = getelementptr i64, ptr %outer, i64 %base
  %origin = load i64, ptr %origin_at
  %address = add i64 %origin, %offset
  %slot = getelementptr i64, ptr %bases, i64 %i
  store i64 %address, ptr %slot
  %more = icmp slt i64 %following, %count
  br i1 %more, label %next, label %end
end:
  call void @drive(ptr %table, ptr %bases)
  ret void
}
"""

# See `Recorder.reader`.
_READ_TILE = """
%Arguments = type {i64, i64, i64, i64}
%Bases = type {ptr, i64, i64, ptr}

define void @read_tile(ptr %arguments, ptr %bases) nounwind {
entry:
  %given = load %Arguments, ptr %arguments
  %nbytes = extractvalue %Arguments %given, 0
  %runs = extractvalue %Arguments %given, 1
  %step = extractvalue %Arguments %given, 2
  %spacing = extractvalue %Arguments %given, 3
  %places = load %Bases, ptr %bases
  %tile = extractvalue %Bases %places, 0
  %first = extractvalue %Bases %places, 1
  %wide_file = extractvalue %Bases %places, 2
  %status = extractvalue %Bases %places, 3
  %file = trunc i64 %wide_file to i32
  %before = call i64 @nanoseconds()
  br label %next
next:
  %left = phi i64 [%runs, %entry], [%fewer, %next]
  %into = phi ptr [%tile, %entry], [%filled, %next]
  %offset = phi i64 [%first, %entry], [%following, %next]
  %got = call i64 @read_at(i32 %file, ptr %into, i64 %nbytes, i64 %offset)
  %fewer = sub i64 %left, 1
  %filled = getelementptr i8, ptr %into, i64 %spacing
  %following = add i64 %offset, %step
  %short = icmp ne i64 %got, %nbytes
  %last = icmp eq i64 %fewer, 0
  %stop = or i1 %short, %last
  br i1 %stop, label %end, label %next
end:
  %after = call i64 @nanoseconds()
  %failed = zext i1 %short to i64
  %spent = sub i64 %after, %before
  %half = insertelement <2 x i64> poison, i64 %failed, i32 0
  %added = insertelement <2 x i64> %half, i64 %spent, i32 1
  %old = load <2 x i64>, ptr %status, align 8
  %new = add <2 x i64> %old, %added
  store <2 x i64> %new, ptr %status, align 8
  ret void
}
"""

# See `Recorder.checker`.
_CHECK = """
declare ptr @memchr(ptr, i32, i64)

define void @check(ptr %arguments, ptr %bases) nounwind {
  %count = load i64, ptr %arguments
  %places = load {ptr, ptr}, ptr %bases
  %flags = extractvalue {ptr, ptr} %places, 0
  %failures = extractvalue {ptr, ptr} %places, 1
  %false = call ptr @memchr(ptr %flags, i32 0, i64 %count)
  %is_found = icmp ne ptr %false, null
  %failed = zext i1 %is_found to i64
  %old = load i64, ptr %failures
  %new = add i64 %old, %failed
  store i64 %new, ptr %failures
  ret void
}
"""

# See `Recorder.row_reader`.
_READ_ROWS = """
%RowBases = type {i64, ptr, ptr, ptr, ptr, ptr, ptr}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal i64 @element(ptr %list, i64 %i) nounwind {
  %at = getelementptr i64, ptr %list, i64 %i
  %value = load i64, ptr %at
  ret i64 %value
}

define void @read_rows(ptr %arguments, ptr %bases) nounwind {
entry:
  %nbytes = load i64, ptr %arguments
  %all = load %RowBases, ptr %bases
  %wide_file = extractvalue %RowBases %all, 0
  %offsets = extractvalue %RowBases %all, 1
  %places = extractvalue %RowBases %all, 2
  %edges = extractvalue %RowBases %all, 3
  %rows = extractvalue %RowBases %all, 4
  %buffer = extractvalue %RowBases %all, 5
  %calls_left = extractvalue %RowBases %all, 6
  %file = trunc i64 %wide_file to i32
  %calls = load i64, ptr %calls_left
  br label %read
read:
  %call = phi i64 [0, %entry], [%next_call, %copied]
  %first = phi i64 [0, %entry], [%stop, %copied]
  %next_call = add i64 %call, 1
  %stop = call i64 @element(ptr %edges, i64 %next_call)
  %last = sub i64 %stop, 1
  %offset = call i64 @element(ptr %offsets, i64 %first)
  %last_offset = call i64 @element(ptr %offsets, i64 %last)
  %extra = sub i64 %last_offset, %offset
  %span = add i64 %extra, %nbytes
  %first_place = call i64 @element(ptr %places, i64 %first)
  %first_byte = mul i64 %first_place, %nbytes
  %first_row = getelementptr i8, ptr %rows, i64 %first_byte
  %is_one_row = icmp eq i64 %extra, 0
  %into = select i1 %is_one_row, ptr %first_row, ptr %buffer
  %in_place = zext i1 %is_one_row to i64
  %first_copied = add i64 %first, %in_place
  %got = call i64 @read_at(i32 %file, ptr %into, i64 %span, i64 %offset)
  %short = icmp ne i64 %got, %span
  br i1 %short, label %end, label %next
next:
  %i = phi i64 [%first_copied, %read], [%following, %copy]
  %more = icmp slt i64 %i, %stop
  br i1 %more, label %copy, label %copied
copy:
  %own_offset = call i64 @element(ptr %offsets, i64 %i)
  %within = sub i64 %own_offset, %offset
  %from = getelementptr i8, ptr %into, i64 %within
  %place = call i64 @element(ptr %places, i64 %i)
  %byte = mul i64 %place, %nbytes
  %to = getelementptr i8, ptr %rows, i64 %byte
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %nbytes, i1 false)
  %following = add i64 %i, 1
  br label %next
copied:
  %left = sub i64 %calls, %next_call
  store i64 %left, ptr %calls_left
  %done = icmp eq i64 %left, 0
  br i1 %done, label %end, label %read
end:
  ret void
}
"""

DRIVER = system.NATIVE + _DRIVE + _RUN_AT + _READ_TILE + _CHECK
READ_ROWS = system.NATIVE + _READ_ROWS

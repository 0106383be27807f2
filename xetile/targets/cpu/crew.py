"""The machine code of threads that run kernels from `native` beside their caller, with no Python between two launches.

A launch offers places. A thread that takes one calls the kernel, which draws work-groups until none is left. The caller
does the same, withdraws the places that nobody took, and waits for the others. So it never waits for a thread to wake.
"""

STATE_BYTES = 256
_EAGER, _PATIENCE = 50_000, 3_000_000  # cycles of waiting, from which a thread yields its core, and then sleeps
_FUTEX, _YIELD, _WAIT, _WAKE = 202, 24, 128, 129  # Linux's numbers on x86-64

_PLACES = "\n".join(
    f"%{name}.at = getelementptr i8, i8* %state, i64 {at}\n%{name} = bitcast i8* %{name}.at to {kind}*"
    for name, kind, at in [
        ("open", "i32", 0),  # places
        ("kernel", "void (i64*)*", 8),
        ("block", "i64*", 16),
        ("busy", "i32", 64),  # places that are open, or whose thread has not finished
        ("asleep", "i32", 128),
    ]
)
# `serve(state)` is a thread's life, and `launch(state, helpers, function, words)` runs a kernel. `on_own_stack(table,
# inputs)` calls the function in the table's fifth word with those arguments, on the stack whose top is in the fourth.
SOURCE = f"""
module asm ".text; .globl on_own_stack; on_own_stack:"
module asm "push %rbp; mov %rsp, %rbp; mov 24(%rdi), %rsp; call *32(%rdi); leave; ret"
declare i64 @llvm.readcyclecounter()
declare void @llvm.x86.sse2.pause()

define internal void @system(i64 %number, i32* %word, i64 %operation, i32 %value) {{
  call i64 asm sideeffect "syscall", "={{rax}},{{rax}},{{rdi}},{{rsi}},{{rdx}},{{r10}},~{{rcx}},~{{r11}},~{{memory}}"(
    i64 %number, i32* %word, i64 %operation, i32 %value, i64 0)
  ret void
}}

define void @serve(i8* %state) {{
  {_PLACES}
  br label %idle
idle:
  %since = call i64 @llvm.readcyclecounter()
  br label %watch
watch:
  %offered = load atomic i32, i32* %open acquire, align 4
  %any = icmp sgt i32 %offered, 0
  br i1 %any, label %take, label %rest
take:
  %fewer = sub i32 %offered, 1
  %swap = cmpxchg i32* %open, i32 %offered, i32 %fewer acquire monotonic
  %taken = extractvalue {{i32, i1}} %swap, 1
  br i1 %taken, label %work, label %watch
work:
  %function = load void (i64*)*, void (i64*)** %kernel
  %words = load i64*, i64** %block
  call void %function(i64* %words)
  atomicrmw sub i32* %busy, i32 1 seq_cst
  br label %idle
rest:
  call void @llvm.x86.sse2.pause()
  %now = call i64 @llvm.readcyclecounter()
  %waited = sub i64 %now, %since
  %long = icmp ugt i64 %waited, {_EAGER}
  br i1 %long, label %yield, label %watch
yield:
  call void @system(i64 {_YIELD}, i32* null, i64 0, i32 0)
  %tired = icmp ugt i64 %waited, {_PATIENCE}
  br i1 %tired, label %sleep, label %watch
sleep:
  atomicrmw add i32* %asleep, i32 1 seq_cst
  call void @system(i64 {_FUTEX}, i32* %open, i64 {_WAIT}, i32 0)
  atomicrmw sub i32* %asleep, i32 1 seq_cst
  br label %idle
}}

define void @launch(i8* %state, i64 %helpers, void (i64*)* %function, i64* %words) {{
  {_PLACES}
  %groups.at = getelementptr i64, i64* %words, i64 1
  %groups = load i64, i64* %groups.at
  %others = sub i64 %groups, 1
  %few = icmp slt i64 %others, %helpers
  %wanted = select i1 %few, i64 %others, i64 %helpers
  %count = trunc i64 %wanted to i32
  %shared = icmp sgt i32 %count, 0
  br i1 %shared, label %offer, label %alone
alone:
  call void %function(i64* %words)
  ret void
offer:
  store void (i64*)* %function, void (i64*)** %kernel
  store i64* %words, i64** %block
  store atomic i32 %count, i32* %busy monotonic, align 4
  store atomic i32 %count, i32* %open seq_cst, align 4
  %sleepers = load atomic i32, i32* %asleep seq_cst, align 4
  %some = icmp sgt i32 %sleepers, 0
  br i1 %some, label %wake, label %work
wake:
  call void @system(i64 {_FUTEX}, i32* %open, i64 {_WAKE}, i32 %count)
  br label %work
work:
  call void %function(i64* %words)
  %untaken = atomicrmw xchg i32* %open, i32 0 seq_cst
  atomicrmw sub i32* %busy, i32 %untaken seq_cst
  %since = call i64 @llvm.readcyclecounter()
  br label %wait
wait:
  %left = load atomic i32, i32* %busy acquire, align 4
  %over = icmp eq i32 %left, 0
  br i1 %over, label %done, label %rest
rest:
  call void @llvm.x86.sse2.pause()
  %now = call i64 @llvm.readcyclecounter()
  %waited = sub i64 %now, %since
  %long = icmp ugt i64 %waited, {_EAGER}
  br i1 %long, label %yield, label %wait
yield:
  call void @system(i64 {_YIELD}, i32* null, i64 0, i32 0)
  br label %wait
done:
  ret void
}}
"""

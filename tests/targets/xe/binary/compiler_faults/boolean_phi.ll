; Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this loop wrong, for every GPU.
;
;   llvm-as boolean_phi.ll && llvm-spirv boolean_phi.bc
;   ocloc compile -spirv_input -file boolean_phi.spv -device pvc
;
; With n = 9 and stop = 7, it should store 1 + 2 + 3 + 4 + 6 = 16. PromoteSubByte reaches %stops through the phis of
; booleans before it visits that, and widens it twice. %skips then becomes `or i1 poison, %five`.
;
; This is not OpenCL C, as that language's front end keeps booleans in memory and so makes no such phi.
target triple = "spir64-unknown-unknown"

define spir_kernel void @sum(i32 addrspace(1)* %out, i32 %n, i32 %stop) {
entry:
  br label %head

head:
  %total = phi i32 [ 0, %entry ], [ %next_total, %latch ]
  %j = phi i32 [ 0, %entry ], [ %next_j, %latch ]
  %first = icmp eq i32 %j, 0
  br i1 %first, label %add, label %test

latch:
  %goes_on = phi i1 [ %still, %add ], [ %not_stops, %test ]
  %next_total = phi i32 [ %added, %add ], [ %total, %test ]
  %next_j = add i32 %j, 1
  %more = icmp slt i32 %next_j, %n
  %again = and i1 %more, %goes_on
  br i1 %again, label %head, label %exit

exit:
  %stopped = xor i1 %goes_on, true
  %result = select i1 %stopped, i32 %next_total, i32 -1
  store i32 %result, i32 addrspace(1)* %out
  ret void

test:
  %stops = icmp eq i32 %j, %stop
  %five = icmp eq i32 %j, 5
  %skips = or i1 %stops, %five
  %not_stops = xor i1 %stops, true
  br i1 %skips, label %latch, label %add

add:
  %still = phi i1 [ %not_stops, %test ], [ true, %head ]
  %added = add i32 %total, %j
  br label %latch
}

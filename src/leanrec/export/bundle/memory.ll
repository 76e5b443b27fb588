; The optimiser turns loops into calls of these, and a bundle links no C library. The last three
; are for macOS. WebAssembly has instructions in their place.

@llvm.compiler.used = appending global [6 x ptr]
    [ptr @memset, ptr @memmove, ptr @memcpy, ptr @bzero, ptr @__bzero, ptr @memset_pattern16]
@__bzero = internal alias void (ptr, i64), ptr @bzero

define void @bzero(ptr %to, i64 %size) "no-builtins" {
    call ptr @memset(ptr %to, i32 0, i64 %size) nobuiltin
    ret void
}

define ptr @memcpy(ptr %to, ptr %from, i64 %size) "no-builtins" {
    %result = call ptr @memmove(ptr %to, ptr %from, i64 %size) nobuiltin
    ret ptr %result
}

define ptr @memmove(ptr %to, ptr %from, i64 %size) noinline "no-builtins" {
start:
    %backwards = icmp ugt ptr %to, %from
    br label %test
test:
    %moved = phi i64 [0, %start], [%next, %single]
    %is_done = icmp eq i64 %moved, %size
    br i1 %is_done, label %done, label %single
single:
    %next = add i64 %moved, 1
    %from_end = sub i64 %size, %next
    %at = select i1 %backwards, i64 %from_end, i64 %moved
    %source = getelementptr i8, ptr %from, i64 %at
    %place = getelementptr i8, ptr %to, i64 %at
    %byte = load i8, ptr %source
    store i8 %byte, ptr %place
    br label %test
done:
    ret ptr %to
}

define ptr @memset(ptr %to, i32 %value, i64 %size) noinline "no-builtins" {
start:
    %byte = trunc i32 %value to i8
    %one = insertelement <32 x i8> poison, i8 %byte, i32 0
    %all = shufflevector <32 x i8> %one, <32 x i8> poison, <32 x i32> zeroinitializer
    br label %test
test:
    %at = phi i64 [0, %start], [%after_many, %many], [%after_one, %single]
    %place = getelementptr i8, ptr %to, i64 %at
    %left = sub i64 %size, %at
    %has_many = icmp uge i64 %left, 32
    br i1 %has_many, label %many, label %few
many:
    store <32 x i8> %all, ptr %place, align 1
    %after_many = add i64 %at, 32
    br label %test
few:
    %is_done = icmp eq i64 %left, 0
    br i1 %is_done, label %done, label %single
single:
    store i8 %byte, ptr %place
    %after_one = add i64 %at, 1
    br label %test
done:
    ret ptr %to
}

define void @memset_pattern16(ptr %to, ptr %pattern, i64 %size) "no-builtins" {
start:
    br label %test
test:
    %at = phi i64 [0, %start], [%next, %single]
    %is_done = icmp eq i64 %at, %size
    br i1 %is_done, label %done, label %single
single:
    %within = and i64 %at, 15
    %source = getelementptr i8, ptr %pattern, i64 %within
    %place = getelementptr i8, ptr %to, i64 %at
    %byte = load i8, ptr %source
    store i8 %byte, ptr %place
    %next = add i64 %at, 1
    br label %test
done:
    ret void
}

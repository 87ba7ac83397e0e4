// The entry point. The grid's third axis continues its first.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) at: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    run(i32(thread), i32(at.x + at.z * grid.x), i32(at.y));
}

// The entry point of a shader that uses subgroups. Threads are numbered so that those of one are neighbours.

var<private> subgroup_width: i32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(subgroup_id) which: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(workgroup_id) at: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    subgroup_width = i32(width);
    run(i32((which * width + lane) & (THREADS - 1)), i32(at.x + at.z * grid.x), i32(at.y));
}

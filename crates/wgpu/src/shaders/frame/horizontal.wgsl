// Runs up to MEMBERS kernels in one grid. A workgroup finds its member by bisection, and takes its arguments.

// The workgroups of a member. In an unused place, `first` is beyond all.
struct Share { first: u32, groups: u32, @size(8) parts: u32 }
struct Row { @align(16) arguments: Arguments }
// The library reads `p.zero`, as in any shader.
struct Table { zero: u32, @align(16) shares: array<Share, MEMBERS>, rows: array<Row, MEMBERS> }

@group(1) @binding(0) var<uniform> p: Table;
var<private> member: u32;

fn run(thread: i32, workgroup: i32, unused: i32) {
    member = 0u;
    for (var reach = 1u << firstLeadingBit(u32(MEMBERS - 1)); reach > 0u; reach >>= 1u) {
        let later = min(member + reach, MEMBERS - 1);
        member = select(member, later, p.shares[later].first <= u32(workgroup));
    }
    let share = p.shares[member];
    let own = u32(workgroup) - share.first;
    // The grid may have a few workgroups to spare.
    if own < share.groups * share.parts {
        run_member(p.rows[member].arguments, thread, i32(own % share.groups), i32(own / share.groups));
    }
}

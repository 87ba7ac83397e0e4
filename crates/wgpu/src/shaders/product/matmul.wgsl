// Strided matrices for tiles.wgsl. `select_batch` sets where they start.

var<private> starts: vec2i;

fn left_line(row: i32) -> vec4i { return vec4i(starts.x + row * p.left_row); }
fn left_term(term: i32) -> vec4i { return vec4i(term * p.left_column); }
fn left_at(line: vec4i, term: vec4i) -> i32 { return line.x + term.x; }

fn right_line(column: i32) -> vec4i { return vec4i(starts.y + column * p.right_column); }
fn right_term(term: i32) -> vec4i { return vec4i(term * p.right_row); }
fn right_at(line: vec4i, term: vec4i) -> i32 { return line.x + term.x; }

// Arranges each row by its sorted positions. Operands: result, input, positions.

fn each(place: i32) { store0(place, load1(place - place % p.size + i32(load2(place)))); }

// Reads the inputs of attention. MASK is 0 for none, 1 for one of `bool` and 2 for one that is added.

// Where this head's queries, keys, values and mask start.
var<private> starts: vec4i;
var<private> example: i32;
var<private> key_head: i32;

fn starts_of(batch: i32, heads: vec4i) -> vec4i {
    return batch * vec4i(p.q_batch, p.k_batch, p.v_batch, p.mask_batch)
        + heads * vec4i(p.q_head, p.k_head, p.v_head, p.mask_head);
}

fn select_head(batch: i32, head: i32) {
    example = batch;
    key_head = head / p.sharing;
    starts = starts_of(batch, vec4i(head, key_head, key_head, head));
}

// The keys that a query sees by position.
fn first_key(query: i32) -> i32 { return max(0, query + p.keys - p.queries - p.before); }
fn end_key(query: i32) -> i32 { return clamp(query + p.keys - p.queries + p.after + 1, 0, p.keys); }

// Four features from a multiple of four on, as `key_at` and `value_at` give them too. Those of queries and
// keys are zero beyond the last.
fn query_at(query: i32, feature: i32) -> vec4f {
    let inside = min(feature, (DEPTH - 1) / 4 * 4);
    return select(vec4f(), run2(starts.x + query * p.q_line + inside, DEPTH - inside)[0], feature < DEPTH);
}

// The scores of four pairs of a query and a key from their products. `in_reach` says which their positions
// allow.
fn masked(products: vec4f, queries: vec4i, keys: vec4i, in_reach: vec4<bool>) -> vec4f {
    var scores = products * bitcast<f32>(p.scale);
    var seen = in_reach;
    if MASK != 0 {
        let lines = min(queries, vec4i(p.queries - 1)) * p.mask_line;
        let at = starts.w + lines + min(keys, vec4i(p.keys - 1)) * p.mask_key;
        let mask = vec4f(f32(load5(at.x)), f32(load5(at.y)), f32(load5(at.z)), f32(load5(at.w)));
        // Minus infinity hides a key even if its score is NaN.
        seen &= bitcast<vec4u>(mask) != vec4u(select(0xff800000u, 0u, MASK == 1));
        if MASK == 2 { scores += mask; }
    }
    return select(vec4f(-infinity()), scores, seen);
}

// The same for one query, which may see the keys from `first` to `end`.
fn scored(products: vec4f, query: i32, keys: vec4i, first: i32, end: i32) -> vec4f {
    return masked(products, vec4i(query), keys, (keys >= vec4i(first)) & (keys < vec4i(end)));
}

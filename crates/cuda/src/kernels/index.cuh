// What gathers and scatters share. INDICES arrays of type INDEX name one slice of the indexed array
// at each position; the other array, the result or the updates, has such a slice for every position.

struct Slice {
    bool valid;
    // Where it starts in the indexed array and in the other.
    I starts[2];
    // Its number among all the slices of the indexed array.
    I number;
};

struct Indexing {
    struct {
        const INDEX* data;
        i64 length, stride;
    } indices[INDICES];
    // Through the indices, then the other array.
    Walk<POSITION_RANK, INDICES + 1> positions;
    // Through a slice of the indexed array and of the other.
    Walk<SLICE_RANK, 2> within;
    Divisor slice_size;
    i64 count;
    Report report;

    INLINE I other_start(I position) const {
        I offsets[INDICES + 1] = {};
        positions.advance(position, offsets);
        return offsets[INDICES];
    }

    INLINE Slice at(I position) const {
        I offsets[INDICES + 1] = {};
        positions.advance(position, offsets);
        Slice slice = {true, {0, offsets[INDICES]}, 0};
#pragma unroll
        for (int axis = 0; axis < INDICES; axis++) {
            I index;
            if (!report.check(indices[axis].data[offsets[axis]], indices[axis].length, index)) {
                slice.valid = false;
                index = 0;
            }
            slice.starts[0] += index * I(indices[axis].stride);
            slice.number = slice.number * I(indices[axis].length) + index;
        }
        return slice;
    }
};

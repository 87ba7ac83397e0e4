//! Runs compiled steps on tiles: one thread's registers, and the traffic between them and memory.

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::{Result, Scalar};

use super::Starts;
use super::compile::{Access, Code, Extent, Phase, Reg, Step};
use super::tiling::SHORT_RUN;
use crate::math::number::{with_size, with_type};
use crate::memory::{Address, Grid, Run, Workspace, copy_grid, prefetch};

/// A rectangle of the index space.
pub(crate) struct Tile {
    pub lines: Range<usize>,
    pub columns: Range<usize>,
}

impl Tile {
    /// The lines and columns that a value of this extent has.
    #[inline]
    fn size(&self, extent: Extent) -> (usize, usize) {
        match extent {
            Extent::One => (1, 1),
            Extent::Line => (self.lines.len(), 1),
            Extent::Full => (self.lines.len(), self.columns.len()),
        }
    }
}

pub(crate) struct Machine<'a> {
    code: &'a Code,
    starts: Starts,
    /// Whether an output lies where an input does. Outputs are then written only once all of a tile is read.
    in_place: bool,
    /// Where each register is now: in its slot, or in an operand.
    places: SmallVec<[Address; 32]>,
    slots: Address,
    /// The memory that the next tile will most likely use, and its length.
    ahead: SmallVec<[(Address, usize); 8]>,
    /// The number of lines and the columns for which the body's invariant steps have run.
    prepared: Option<(usize, Range<usize>)>,
    _memory: Workspace,
}

impl<'a> Machine<'a> {
    pub fn new(code: &'a Code, starts: &[Address], constants: &[Scalar]) -> Result<Self> {
        let start = |access: &Access| access.start.map(|index| starts[index]);
        let Phase { reads, writes, .. } = &code.body;
        let in_place = writes.iter().any(|write| reads.iter().any(|read| start(read) == start(write)));
        let starts = Starts::from_slice(starts);
        let mut memory = Workspace::new(
            code.slots.saturating_mul(code.slot_bytes).saturating_add(8 * code.registers.len()),
        )?;
        let (places, ahead) = (SmallVec::with_capacity(code.registers.len()), SmallVec::new());
        let mut machine = Self {
            code,
            starts,
            in_place,
            places,
            slots: memory.address(),
            ahead,
            prepared: None,
            _memory: memory,
        };
        for register in 0..code.registers.len() {
            machine.places.push(machine.home(register as Reg));
        }
        for constant in &code.constants {
            let given = constants[constant.index];
            let bits =
                if given.dtype() == constant.dtype { given } else { given.cast(constant.dtype) }.bits();
            // SAFETY: each register has eight bytes after the slots.
            unsafe { machine.place(constant.register).ptr::<u64>().write(bits) };
        }
        Ok(machine)
    }

    /// Gives an input another start, which is no output's.
    pub fn move_input(&mut self, input: usize, start: Address) {
        (self.starts[input], self.prepared) = (start, None);
    }

    fn home(&self, register: Reg) -> Address {
        let slot = |slot: usize| self.slots.step(slot as isize, self.code.slot_bytes);
        let constant = slot(self.code.slots).step(register as isize, 8);
        self.code.registers[register as usize].slot.map_or(constant, |own| slot(own as usize))
    }

    fn start(&self, access: &Access) -> Address {
        access.start.map_or(Address::NULL, |index| self.starts[index])
    }

    fn place(&self, register: Reg) -> Address {
        self.places[register as usize]
    }

    /// The lines, columns and element size of a register in this tile.
    #[inline]
    fn dimensions(&self, register: Reg, tile: &Tile) -> (usize, usize, usize) {
        let register = &self.code.registers[register as usize];
        let (lines, columns) = tile.size(register.extent);
        (lines, columns, register.size.into())
    }

    /// Starts `count` totals of each reduction afresh.
    ///
    /// # Safety
    /// `count` may be no more than the elements of a tile.
    pub unsafe fn clear_totals(&mut self, count: usize) {
        for total in &self.code.totals {
            let identity = Grid { start: Address::new(&raw const total.identity), down: 0, across: 0 };
            let size = self.code.registers[total.register as usize].size.into();
            // SAFETY: a slot holds a whole tile, and there are no more totals than that.
            unsafe { copy_grid(identity, Grid::rows(self.place(total.register), 0), 1, count, size) };
        }
    }

    /// Folds `copies` lines of `width` totals into the first, pairwise.
    ///
    /// # Safety
    /// That many totals must have been cleared.
    pub unsafe fn merge_totals(&mut self, copies: usize, width: usize) {
        for total in &self.code.totals {
            let size = usize::from(self.code.registers[total.register as usize].size);
            let (start, mut left) = (self.place(total.register), copies);
            while left > 1 {
                let kept = left.div_ceil(2);
                // SAFETY: these lines were cleared, and the two halves do not overlap.
                unsafe {
                    (total.accumulate)(start, start.step(kept as isize, width * size), left - kept, width)
                };
                left = kept;
            }
        }
    }

    /// # Safety
    /// The tile must lie within the operands, be no larger than the tiling's, and be this thread's alone.
    pub unsafe fn run_body(&mut self, tile: &Tile) {
        let (body, size) = (&self.code.body, Some((tile.lines.len(), tile.columns.clone())));
        let is_prepared = std::mem::replace(&mut self.prepared, size.clone()) == size;
        // SAFETY: the caller's promise.
        unsafe { self.run(body, if is_prepared { body.invariant } else { 0 }, tile) }
    }

    /// # Safety
    /// As for [`Machine::run_body`].
    pub unsafe fn run_finish(&mut self, tile: &Tile) {
        // SAFETY: the caller's promise.
        unsafe { self.run(&self.code.finish, 0, tile) }
    }

    /// # Safety
    /// As for [`Machine::run_body`], with a phase of this machine's code.
    unsafe fn run(&mut self, phase: &Phase, first: usize, tile: &Tile) {
        self.ahead.clear();
        let in_place = self.in_place;
        let is_stored = |read: &Access| phase.writes.iter().any(|write| write.register == read.register);
        for access in phase.reads.iter().filter(|read| read.start.is_some() && !(in_place && is_stored(read)))
        {
            self.bind(access, tile);
        }
        for access in phase.writes.iter().filter(|write| write.direct && !in_place) {
            self.bind(access, tile);
        }
        for (index, step) in phase.steps[first..].iter().enumerate() {
            self.fetch_ahead(index, phase.steps.len() - first);
            // SAFETY: every register has room for its extent, and a step's result shares none with its
            // operands; accesses are in bounds by the caller's promise.
            unsafe { self.step(*step, phase, tile) };
        }
    }

    /// Puts the register of `access` in the operand itself if the tile is dense there.
    fn bind(&mut self, access: &Access, tile: &Tile) {
        let (lines, columns, size) = self.dimensions(access.register, tile);
        let (down, lines_left) = access.lines.run_at(tile.lines.start);
        let (across, columns_left) = access.columns.run_at(tile.columns.start);
        let dense = (columns == 1 || access.columns.stride == 1 && columns <= columns_left)
            && (lines == 1 || access.lines.stride == columns as isize && lines <= lines_left);
        let place =
            if dense { self.start(access).step(down + across, size) } else { self.home(access.register) };
        self.places[access.register as usize] = place;
        let (bytes, more) = (lines * columns * size, columns < columns_left || lines < lines_left);
        if dense && more && self.code.prefetches && (512..=32768).contains(&bytes) {
            self.ahead.push((place.step(1, bytes), bytes));
        }
    }

    /// Spreads the loading of the next tile over the steps of this one, which leave memory idle.
    #[inline]
    fn fetch_ahead(&self, step: usize, steps: usize) {
        for &(start, bytes) in &self.ahead {
            let share = (bytes as u32 / 64).div_ceil(steps as u32) as usize;
            for line in step * share..(bytes / 64).min((step + 1) * share) {
                prefetch(start.step(line as isize, 64).ptr::<u8>());
            }
        }
    }

    /// # Safety
    /// As for [`Machine::run_body`], with a phase of this machine's code.
    #[inline(always)]
    unsafe fn step(&self, step: Step, phase: &Phase, tile: &Tile) {
        // SAFETY: the caller's promise.
        unsafe {
            match step {
                Step::Apply(function, out, [a, b, c]) => {
                    let (lines, columns, _) = self.dimensions(out, tile);
                    function(self.place(out), self.place(a), self.place(b), self.place(c), lines * columns);
                }
                Step::Fold(function, out, from) | Step::Accumulate(function, out, from) => {
                    let (lines, columns, _) = self.dimensions(from, tile);
                    function(self.place(out), self.place(from), lines, columns);
                }
                Step::Spread(out, from) => {
                    let (lines, columns, size) = self.dimensions(out, tile);
                    let one = self.code.registers[from as usize].extent == Extent::One;
                    let (lines, columns) = if one { (1, lines * columns) } else { (lines, columns) };
                    let from = Grid { start: self.place(from), down: 1, across: 0 };
                    copy_grid(from, Grid::rows(self.place(out), columns), lines, columns, size);
                }
                Step::Read(access) => {
                    let access = &phase.reads[access];
                    if self.place(access.register) == self.home(access.register) {
                        self.transfer::<true>(access, tile);
                    }
                }
                Step::Write(access) => {
                    let access = &phase.writes[access];
                    if !access.direct || self.place(access.register) == self.home(access.register) {
                        self.transfer::<false>(access, tile);
                    }
                }
                Step::Count(access) => {
                    self.blocks(&phase.reads[access], tile, |steps, to, lines, columns, size| {
                        with_type!(size, { 4 => i32, 8 => i64 }, T => for line in 0..lines.length {
                            let mut next = (lines.offset + columns.offset + line as isize * steps.down) as T;
                            for out in to.from(line, 0, size).start.slice_mut::<T>(0, columns.length) {
                                (*out, next) = (next, next.wrapping_add(steps.across as T));
                            }
                        })
                    })
                }
            }
        }
    }

    /// Copies a tile into its register if it `READS`, else out of it.
    ///
    /// # Safety
    /// As for [`Machine::run_body`].
    #[inline]
    unsafe fn transfer<const READS: bool>(&self, access: &Access, tile: &Tile) {
        let (height, width, size) = self.dimensions(access.register, tile);
        let block = access.lines.run.min(height) * access.columns.run.min(width);
        if (1..SHORT_RUN).contains(&block) && 4 * block <= height * width {
            // SAFETY: the elements have that size.
            return with_size!(size, T => unsafe { self.transfer_each::<T, READS>(access, tile) });
        }
        self.blocks(access, tile, |memory, register, lines, columns, size| {
            let (from, to) = if READS { (memory, register) } else { (register, memory) };
            // SAFETY: the block lies in the tile, and a register that is copied is not in its operand.
            unsafe { copy_grid(from, to, lines.length, columns.length, size) };
        });
    }

    /// [`Machine::transfer`] element by element, through a table of the columns' offsets.
    ///
    /// # Safety
    /// As for [`Machine::run_body`], and `T` must have the size of an element.
    #[inline(never)]
    unsafe fn transfer_each<T: Copy, const READS: bool>(&self, access: &Access, tile: &Tile) {
        const TABLE: usize = 256;
        let (height, width, _) = self.dimensions(access.register, tile);
        let (memory, register) = (self.start(access).ptr::<T>(), self.place(access.register).ptr::<T>());
        let (mut table, mut columns) = ([0; TABLE], access.columns.offsets(tile.columns.start));
        for first in (0..width).step_by(TABLE) {
            let table = &mut table[..TABLE.min(width - first)];
            table.iter_mut().zip(&mut columns).for_each(|(entry, offset)| *entry = offset);
            for (line, down) in access.lines.offsets(tile.lines.start).take(height).enumerate() {
                for (column, across) in table.iter().enumerate() {
                    // SAFETY: both are this element of the tile. Volatile keeps slower gather instructions out.
                    unsafe {
                        let (far, near) =
                            (memory.offset(down + across), register.add(line * width + first + column));
                        if READS { *near = far.read_volatile() } else { far.write_volatile(*near) }
                    }
                }
            }
        }
    }

    /// Visits the evenly strided blocks of a tile, in the operand and in its register.
    #[inline]
    fn blocks(&self, access: &Access, tile: &Tile, visit: impl Fn(Grid, Grid, Run, Run, usize)) {
        let (height, width, size) = self.dimensions(access.register, tile);
        let register = Grid::rows(self.place(access.register), width);
        let (down, across) = (access.lines.stride, access.columns.stride);
        for lines in access.lines.runs(tile.lines.start..tile.lines.start + height) {
            for columns in access.columns.runs(tile.columns.start..tile.columns.start + width) {
                let memory = Grid {
                    start: self.start(access).step(lines.offset + columns.offset, size),
                    down,
                    across,
                };
                visit(memory, register.from(lines.skipped, columns.skipped, size), lines, columns, size);
            }
        }
    }
}

//! Declares the host's side of a kernel's structure, and has NVRTC check that against the kernel's.

use std::fmt::Write;

use smallvec::SmallVec;

use super::Arguments;

/// A type in a kernel's parameter.
#[derive(Debug, PartialEq)]
pub(crate) enum CType {
    /// A pointer or an integer of 64 bits.
    Word,
    /// With no length if the module's macros set that.
    Array(&'static CType, Option<usize>),
    Struct(&'static [Field]),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Field {
    pub name: &'static str,
    pub of: &'static CType,
    /// The macros without which the kernel lacks it.
    pub needs: &'static [&'static str],
}

/// A value that a kernel can be passed.
pub(crate) trait Argument {
    const TYPE: &'static CType;

    fn write(&self, to: &mut Arguments);
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            const TYPE: &'static CType = &CType::Word;

            fn write(&self, to: &mut Arguments) {
                to.0.push(*self as u64);
            }
        }
    )*};
}

words!(u64, usize, isize, bool);

impl<T: Argument, const N: usize> Argument for [T; N] {
    const TYPE: &'static CType = &CType::Array(T::TYPE, Some(N));

    fn write(&self, to: &mut Arguments) {
        self.iter().for_each(|element| element.write(to));
    }
}

/// An array whose length is a macro. Up to `N` elements take no allocation.
pub(crate) type List<T, const N: usize> = SmallVec<[T; N]>;

impl<A: smallvec::Array<Item: Argument>> Argument for SmallVec<A> {
    const TYPE: &'static CType = &CType::Array(A::Item::TYPE, None);

    fn write(&self, to: &mut Arguments) {
        self.iter().for_each(|element| element.write(to));
    }
}

impl<T: Argument> Argument for Option<T> {
    const TYPE: &'static CType = T::TYPE;

    fn write(&self, to: &mut Arguments) {
        self.iter().for_each(|value| value.write(to));
    }
}

/// Declares structures whose fields have the names and the order of the kernel's. A field under `#ifdef NAME` is
/// an `Option<..> where NAME`.
macro_rules! structs {
    ($(
        $(#[$doc:meta])*
        struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty $(where $needs:ident)?),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        const _: () = {
            use $crate::arguments::declare::{Argument, CType, Field};

            impl Argument for $name {
                const TYPE: &'static CType = &CType::Struct(&[$(Field {
                    name: stringify!($field),
                    of: <$type>::TYPE,
                    needs: &[$(stringify!($needs))?],
                }),*]);

                fn write(&self, to: &mut $crate::arguments::Arguments) {
                    $(self.$field.write(to);)*
                }
            }
        };
    )*};
}

pub(super) use structs;

/// NVRTC 12 has no `offsetof`.
const HELPERS: &str = "
template <class P> P parameter_of(void (*)(P));
#define MEMBER(path) (((Parameter*)0)->path)
#define START(path) ((size_t)__INTADDR__(&MEMBER(path)))
#define END(path) (START(path) + sizeof(MEMBER(path)))
";

/// C++ that compiles only if the parameter of each kernel has its type: the same fields, in order and without gaps.
pub(crate) fn assertions(kernels: &[(&str, &CType)], is_defined: &dyn Fn(&str) -> bool) -> String {
    let mut text = HELPERS.to_owned();
    for (kernel, of) in kernels {
        _ = writeln!(text, "namespace check_{kernel} {{");
        _ = writeln!(text, "struct Parameter {{ decltype(parameter_of({kernel})) p; }};");
        of.assert_at("p", is_defined, &mut |condition| {
            _ = writeln!(text, "static_assert({condition}, \"The host passes {kernel} other arguments.\");");
        });
        text += "}\n";
    }
    text
}

impl CType {
    fn assert_at(&self, path: &str, is_defined: &dyn Fn(&str) -> bool, assert: &mut dyn FnMut(String)) {
        match *self {
            Self::Word => assert(format!("sizeof(MEMBER({path})) == 8")),
            Self::Array(element, length) => {
                element.assert_at(&format!("{path}[0]"), is_defined, assert);
                if let Some(length) = length {
                    assert(format!("sizeof(MEMBER({path})) == {length} * sizeof(MEMBER({path}[0]))"));
                }
            }
            Self::Struct(fields) => {
                let mut next = format!("START({path})");
                for field in fields.iter().filter(|field| field.needs.iter().all(|name| is_defined(name))) {
                    let member = format!("{path}.{}", field.name);
                    assert(format!("START({member}) == {next}"));
                    field.of.assert_at(&member, is_defined, assert);
                    next = format!("END({member})");
                }
                assert(format!("END({path}) - {next} < alignof(decltype(MEMBER({path})))"));
            }
        }
    }
}

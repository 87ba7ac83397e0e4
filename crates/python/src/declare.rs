//! The macro that declares operations as Python functions.

/// Declares Python functions that take a `stream`, and a `register` function that adds them to a module.
///
/// ```ignore
/// operations! {
///     /// The docstring.
///     fn sum(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::sum(&a, ..);
///     /// A result other than one array is declared; its type is a `Returned`.
///     fn unstack(x: Arr, /, *, axis: isize = 0) -> Tuple => ops::unstack(&x, axis).map(Tuple);
/// }
/// ```
///
/// The parameters are Python's, with the types of `crate::arguments`; `stream=None` follows them, and is
/// current while the body runs. A default is a literal, `None`, `Some(literal)`, or
/// `(expression, "as Python shows it")`. `*name` collects the remaining arguments, and `py` as the first
/// parameter is the interpreter. The body is a `Result`, and may use `?` on errors of both languages.
///
/// Results alias no argument, even where there was nothing to do, unless the list begins with `views:`.
macro_rules! operations {
    (views: $($items:tt)*) => { $crate::declare::operations!(@all ::std::convert::identity; $($items)*); };
    (#$($items:tt)*) => { $crate::declare::operations!(@all $crate::results::Returned::unaliased; #$($items)*); };
    (@all $finish:path; $($(#[doc = $doc:expr])+ fn $name:ident($($parameters:tt)*) $(-> $result:ty)? => $body:expr;)*) => {
        $($crate::declare::operations! {
            @parse [[$($doc)+] $name [$($result)?] $finish, $body] [] [] [] $($parameters)*,
        })*

        pub fn register(module: &::pyo3::Bound<'_, ::pyo3::types::PyModule>) -> ::pyo3::PyResult<()> {
            $(::pyo3::types::PyModuleMethods::add_function(module, ::pyo3::wrap_pyfunction!(self::$name, module)?)?;)*
            Ok(())
        }
    };

    // Each step moves one parameter into PyO3's signature, the Rust parameters and the text signature.
    (@parse $item:tt [] [] [] $py:ident, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item [] [$py: ::pyo3::Python<'_>,] [] $($rest)*);
    };
    (@parse $item:tt [$($s:tt)*] [$($p:tt)*] [$($t:tt)*] *$name:ident, $($rest:tt)*) => {
        $crate::declare::operations! {
            @parse $item [$($s)* *$name,] [$($p)* $name: &::pyo3::Bound<'_, ::pyo3::types::PyTuple>,]
            [$($t)* "*", stringify!($name), ", ",] $($rest)*
        }
    };
    (@parse $item:tt [$($s:tt)*] [$($p:tt)*] [$($t:tt)*] $name:ident: $type:ty, $($rest:tt)*) => {
        $crate::declare::operations! {
            @parse $item [$($s)* $name,] [$($p)* $name: $type,] [$($t)* stringify!($name), ", ",] $($rest)*
        }
    };
    (@parse $item:tt $s:tt $p:tt $t:tt $name:ident: $type:ty = Some($value:expr), $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item $s $p $t $name: $type = (Some($value), stringify!($value)), $($rest)*);
    };
    (@parse $item:tt $s:tt $p:tt $t:tt $name:ident: $type:ty = true, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item $s $p $t $name: $type = (true, "True"), $($rest)*);
    };
    (@parse $item:tt $s:tt $p:tt $t:tt $name:ident: $type:ty = false, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item $s $p $t $name: $type = (false, "False"), $($rest)*);
    };
    (@parse $item:tt $s:tt $p:tt $t:tt $name:ident: $type:ty = None, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item $s $p $t $name: $type = (None, "None"), $($rest)*);
    };
    (@parse $item:tt [$($s:tt)*] [$($p:tt)*] [$($t:tt)*] $name:ident: $type:ty = ($value:expr, $shown:expr), $($rest:tt)*) => {
        $crate::declare::operations! {
            @parse $item [$($s)* $name = $value,] [$($p)* $name: $type,]
            [$($t)* stringify!($name), "=", $shown, ", ",] $($rest)*
        }
    };
    (@parse $item:tt $s:tt $p:tt $t:tt $name:ident: $type:ty = $value:literal, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item $s $p $t $name: $type = ($value, stringify!($value)), $($rest)*);
    };
    (@parse $item:tt [$($s:tt)*] $p:tt [$($t:tt)*] $mark:tt, $($rest:tt)*) => {
        $crate::declare::operations!(@parse $item [$($s)* $mark,] $p [$($t)* stringify!($mark), ", ",] $($rest)*);
    };
    (@parse [[$($doc:expr)+] $name:ident [$($result:ty)?] $finish:path, $body:expr] [$($s:tt)*] [$($p:tt)*] [$($t:tt)*]) => {
        #[doc = concat!($crate::declare::operations!(@name $name), "(", $($t)* "stream=None)\n--\n")]
        $(#[doc = $doc])+
        #[::pyo3::pyfunction(signature = ($($s)* stream = None), text_signature = None)]
        #[allow(clippy::too_many_arguments, clippy::needless_question_mark, non_snake_case)]
        fn $name(
            $($p)*
            stream: Option<$crate::stream::StreamArgument>,
        ) -> $crate::error::Outcome<$crate::results::Out<$crate::declare::operations!(@result $($result)?)>> {
            $crate::error::guard(|| {
                let _scope = stream.map(|stream| stream.0.enter());
                let result: $crate::declare::operations!(@result $($result)?) = $body?;
                Ok($crate::results::Out($finish(result)))
            })
        }
    };
    (@name r#where) => { "where" };
    (@name $name:ident) => { stringify!($name) };
    (@result) => { ::unipool::Array };
    (@result $result:ty) => { $result };
}
pub(crate) use operations;

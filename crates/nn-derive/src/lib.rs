//! `#[derive(Module)]`. Use it through `unipool-nn`, whose `Module` trait documents it.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Field, LitStr, Member, Result, parse_macro_input, parse_quote};

/// Implements `Module` and `Tree` for a struct.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

/// What a field's `#[module(..)]` attributes say.
#[derive(Default)]
struct Options {
    skip: bool,
    frozen: bool,
    flatten: bool,
    rename: Option<String>,
}

impl Options {
    fn of(field: &Field) -> Result<Self> {
        let mut options = Self::default();
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.get_ident().map(ToString::to_string).as_deref() {
                    Some("skip") => options.skip = true,
                    Some("frozen") => options.frozen = true,
                    Some("flatten") => options.flatten = true,
                    Some("rename") => options.rename = Some(meta.value()?.parse::<LitStr>()?.value()),
                    _ => return Err(meta.error("expected `skip`, `frozen`, `flatten` or `rename = \"..\"`")),
                }
                Ok(())
            })?;
        }
        Ok(options)
    }
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(&input.ident, "`Module` can be derived only for structs"));
    };
    let (mut walks, mut settings) = (Vec::new(), Vec::new());
    let is_generic = input.generics.type_params().next().is_some();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        let (options, kind) = (Options::of(field)?, &field.ty);
        if is_generic {
            let bound = if options.skip { quote!(::core::fmt::Debug) } else { quote!(::unipool_nn::Module) };
            input.generics.make_where_clause().predicates.push(parse_quote!(#kind: #bound + Clone));
        }
        if options.skip {
            settings.push(quote!(::unipool_nn::derived::describe(&self.#member, state);));
            continue;
        }
        let name = match (options.rename, &member) {
            _ if options.flatten => String::new(),
            (Some(name), _) => name,
            (None, Member::Named(name)) => name.unraw().to_string(),
            (None, Member::Unnamed(place)) => place.index.to_string(),
        };
        let visit = if options.frozen { quote!(frozen) } else { quote!(field) };
        walks.push(quote!(walk.#visit(#name, &mut self.#member);));
        settings.push(quote!(::unipool_nn::Module::settings(&self.#member, state);));
    }
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #generics ::unipool_nn::Module for #name #arguments #bounds {
            fn walk(&mut self, walk: &mut ::unipool_nn::Walk<'_>) {
                #(#walks)*
            }

            fn settings(&self, state: &mut dyn ::core::hash::Hasher) {
                #(#settings)*
            }
        }

        #[automatically_derived]
        impl #generics ::unipool_nn::derived::Tree for #name #arguments #bounds {
            fn map(
                &self,
                replace: &mut dyn FnMut(&::unipool_nn::derived::Array) -> ::unipool_nn::derived::Array,
            ) -> Self {
                ::unipool_nn::derived::map(self, replace)
            }

            fn describe(&self, state: &mut dyn ::core::hash::Hasher) {
                ::unipool_nn::Module::settings(self, state)
            }
        }
    })
}

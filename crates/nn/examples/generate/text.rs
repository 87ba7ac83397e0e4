//! From text to tokens and back, with the model's tokenizer and chat template.

use std::path::Path;

use kitoken::{InsertionPosition, Kitoken};
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use crate::Result;
use crate::config::{read_file, read_json};

pub struct Tokenizer {
    codec: Kitoken,
    /// `tokenizer_config.json`.
    settings: Value,
    template: Option<String>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn read(folder: &Path) -> Result<Self> {
        let codec = crate::tokenizer::read(folder)?;
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let optional = |name: &str| present(name).map_or(Ok(Value::Null), |path| read_json(&path));
        let settings = optional("tokenizer_config.json")?;
        let template = match present("chat_template.jinja") {
            Some(path) => Some(String::from_utf8(read_file(&path)?)?),
            None => settings["chat_template"].as_str().map(str::to_owned),
        };
        let mut tokenizer = Self { codec, settings, template, end_tokens: Vec::new() };
        tokenizer.end_tokens.extend(tokenizer.tokens(tokenizer.special("eos_token"))?.last());
        for name in ["config.json", "generation_config.json"] {
            let ids = optional(name)?["eos_token_id"].take();
            let ids = if let Value::Array(ids) = ids { ids } else { vec![ids] };
            tokenizer.end_tokens.extend(ids.iter().filter_map(Value::as_u64).map(|id| id as u32));
        }
        Ok(tokenizer)
    }

    /// The tokens of `prompt`: as a user's message if `chat` and the model has a template, else as a text's start.
    pub fn encode(&self, prompt: &str, chat: bool) -> Result<Vec<u32>> {
        if let Some(template) = self.template.as_ref().filter(|_| chat) {
            let rendered = self.render(template, prompt);
            return self
                .tokens(&rendered.map_err(|cause| format!("the chat template failed, try --raw: {cause}"))?);
        }
        let opening = self.codec.to_definition().config.templates.into_iter().find(|piece| {
            matches!(piece.position, InsertionPosition::SequenceStart | InsertionPosition::SubSequenceStart)
        });
        Ok([self.tokens(&opening.map(|piece| piece.content).unwrap_or_default())?, self.tokens(prompt)?]
            .concat())
    }

    /// The bytes of the text, which may stop within a character.
    pub fn decode(&self, tokens: &[u32]) -> Result<Vec<u8>> {
        Ok(self.codec.decode(tokens, true).map_err(|cause| format!("cannot decode the answer: {cause:?}"))?)
    }

    pub fn ends_answer(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.codec.encode(text, true).map_err(|cause| format!("cannot encode the prompt: {cause:?}"))?)
    }

    fn special(&self, name: &str) -> &str {
        self.settings[name].as_str().or(self.settings[name]["content"].as_str()).unwrap_or_default()
    }

    fn render(&self, template: &str, prompt: &str) -> std::result::Result<String, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(
            minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?,
        );
        // Templates are written for Python, whose strings have methods.
        jinja.set_unknown_method_callback(|_, value, method, arguments| {
            let text = value.as_str().ok_or(ErrorKind::UnknownMethod)?;
            Ok(match (method, arguments.first().and_then(|argument| argument.as_str())) {
                ("strip", None) => text.trim().into(),
                ("startswith", Some(start)) => text.starts_with(start).into(),
                ("endswith", Some(end)) => text.ends_with(end).into(),
                _ => return Err(ErrorKind::UnknownMethod.into()),
            })
        });
        let values = context! {
            messages => vec![context! { role => "user", content => prompt }],
            add_generation_prompt => true,
            bos_token => self.special("bos_token"),
            eos_token => self.special("eos_token"),
        };
        jinja.render_str(template, values)
    }
}

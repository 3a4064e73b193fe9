//! Turns a Dockerfile into the steps of a build. What it can't turn, it refuses by name and line.

mod context;
mod ignore;
mod words;

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use parse_dockerfile::{
    Command, Flag, HealthcheckArguments, Instruction, Keyword, RunInstruction, Source,
    UnescapedString,
};
use sandboxd_api::expand;

pub use self::context::Context;
use self::words::{announce_here_documents, join_lines, literal, words};

const ARCHIVES: [&str; 8] =
    [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst"];

#[derive(Debug, Default, PartialEq)]
pub struct Translation {
    pub from: String,
    pub steps: Vec<Step>,
    pub start: Option<String>,
    pub ready: Option<String>,
    /// Of instructions that do nothing here.
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    pub kind: &'static str,
    /// As the API takes them. A COPY lacks its first, which comes of `sources`.
    pub args: Vec<String>,
    pub sources: Vec<String>,
}

struct Translator<'a, 'text> {
    text: &'a str,
    escape: char,
    given: &'a BTreeMap<String, String>,
    globals: BTreeMap<String, String>,
    /// As far as they can be known without the image.
    variables: BTreeMap<String, String>,
    shell: Option<Vec<String>>,
    entrypoint: Option<&'a Command<'text>>,
    command: Option<&'a Command<'text>>,
    out: Translation,
}

pub fn translate(text: &str, build_args: &BTreeMap<String, String>) -> Result<Translation> {
    let text = &announce_here_documents(text.trim_start_matches('\u{feff}'));
    let file = parse_dockerfile::parse(text)?;
    let mut translator = Translator {
        text,
        escape: file
            .parser_directives
            .escape
            .as_ref()
            .map_or('\\', |directive| directive.value.value),
        given: build_args,
        globals: BTreeMap::new(),
        variables: platform_arguments(),
        shell: None,
        entrypoint: None,
        command: None,
        out: Translation::default(),
    };
    for instruction in &file.instructions {
        let keyword = keyword(instruction)?.span.clone();
        let (line, name) =
            (text[..keyword.start].matches('\n').count() + 1, text[keyword].to_ascii_uppercase());
        translator
            .take(instruction, line, &name)
            .with_context(|| format!("line {line}: {name}"))?;
    }
    let unused = build_args.keys().filter(|name| {
        !translator.variables.contains_key(*name) && !translator.globals.contains_key(*name)
    });
    translator
        .out
        .notes
        .extend(unused.map(|name| format!("no ARG takes the build argument {name}")));
    let start = match (translator.entrypoint, translator.command) {
        (Some(first @ Command::Exec(_)), Some(rest)) => {
            Some(exec(&[translator.argv(first), translator.argv(rest)].concat())?)
        }
        (Some(only), _) | (None, Some(only)) => Some(translator.script(only)?),
        (None, None) => None,
    };
    Ok(Translation { start, ..translator.out })
}

impl<'a, 'text> Translator<'a, 'text> {
    fn take(&mut self, instruction: &'a Instruction<'text>, line: usize, name: &str) -> Result<()> {
        let mut sources = Vec::new();
        let (kind, args) = match instruction {
            Instruction::Arg(it) => return self.arguments(&it.arguments.value, line),
            Instruction::Env(it) => ("ENV", self.environment(&it.arguments.value)?),
            Instruction::Run(it) => ("RUN", vec![self.run(it)?]),
            Instruction::Workdir(it) => ("WORKDIR", vec![self.word(&it.arguments)?]),
            Instruction::User(it) => ("USER", vec![self.word(&it.arguments)?]),
            Instruction::Copy(it) => {
                sources = self.sources(&it.src)?;
                ("COPY", self.copy(&it.options, &it.dest)?)
            }
            Instruction::Add(it) => {
                sources = self.sources(&it.src)?;
                let is_special = |source: &&String| {
                    source.contains("://")
                        || source.starts_with("git@")
                        || ARCHIVES.iter().any(|end| source.ends_with(end))
                };
                if let Some(source) = sources.iter().find(is_special) {
                    bail!(
                        "downloading or unpacking {source} is not supported; use RUN, after a \
                         COPY if need be"
                    );
                }
                ("COPY", self.copy(&it.options, &it.dest)?)
            }
            other => return self.take_setting(other, line, name),
        };
        self.out.steps.push(Step { line, kind, args, sources });
        Ok(())
    }

    fn take_setting(
        &mut self,
        instruction: &'a Instruction<'text>,
        line: usize,
        name: &str,
    ) -> Result<()> {
        match instruction {
            Instruction::From(it) => {
                ensure!(
                    self.out.from.is_empty(),
                    "a build in several stages is not supported; build it with Docker, and start \
                     from that image"
                );
                let [platform] = self.flags(&it.options, ["platform"])?;
                let platform = self.evaluate(&platform)?;
                ensure!(
                    ["", "linux/amd64"].contains(&&*platform),
                    "--platform={platform} is not supported; guests are linux/amd64"
                );
                self.out.from = self.evaluate(&self.word(&it.image)?)?;
                ensure!(
                    !["", "scratch"].contains(&&*self.out.from),
                    "an empty image is not supported, since sandboxes need a shell"
                );
                self.globals = std::mem::take(&mut self.variables);
            }
            Instruction::Shell(it) => {
                self.shell = Some(it.arguments.iter().map(|word| word.value.to_string()).collect())
            }
            Instruction::Cmd(it) => {
                self.command = Some(&it.arguments).filter(|command| !self.argv(command).is_empty())
            }
            Instruction::Entrypoint(it) => {
                self.entrypoint =
                    Some(&it.arguments).filter(|command| !self.argv(command).is_empty())
            }
            Instruction::Healthcheck(it) => {
                self.out.ready = match &it.arguments {
                    HealthcheckArguments::Cmd { arguments, .. } => Some(self.script(arguments)?),
                    _ => None,
                };
                let notes = it.options.iter().map(|flag| {
                    format!(
                        "line {line}: --{} has no effect; the check runs until it first succeeds",
                        flag.name.value
                    )
                });
                self.out.notes.extend(notes);
            }
            Instruction::Expose(_)
            | Instruction::Label(_)
            | Instruction::Maintainer(_)
            | Instruction::Stopsignal(_)
            | Instruction::Volume(_) => {
                self.out.notes.push(format!("line {line}: {name} has no effect on a sandbox"));
            }
            _ => bail!("this instruction is not supported"),
        }
        Ok(())
    }

    /// Unlike ENV's, each sees those before it. Those before FROM are no steps.
    fn arguments(&mut self, text: &str, line: usize) -> Result<()> {
        for word in words(text, self.escape, true)? {
            let (name, usual) = word
                .split_once('=')
                .map_or((&*word, None), |(name, usual)| (name, Some(usual.to_owned())));
            let known =
                |values: &BTreeMap<String, String>| values.get(name).map(|value| literal(value));
            if let Some(value) = known(self.given).or(usual).or(known(&self.globals)) {
                let step = Step {
                    line,
                    kind: "ARG",
                    args: self.set(vec![[name.into(), value]])?,
                    sources: Vec::new(),
                };
                self.out.steps.extend((!self.out.from.is_empty()).then_some(step));
            }
        }
        Ok(())
    }

    fn environment(&mut self, text: &str) -> Result<Vec<String>> {
        // The old form has a name, a space and a value.
        if let Some((name, value)) =
            text.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('='))
        {
            return self
                .set(vec![[name.into(), words(value.trim(), self.escape, false)?.concat()]]);
        }
        let pair = |word: &String| {
            word.split_once('=')
                .map(|(name, value)| [name.into(), value.into()])
                .with_context(|| format!("'{word}' is not name=value"))
        };
        self.set(words(text, self.escape, true)?.iter().map(pair).collect::<Result<_>>()?)
    }

    fn set(&mut self, pairs: Vec<[String; 2]>) -> Result<Vec<String>> {
        let values = pairs
            .iter()
            .map(|[name, value]| Ok((name.clone(), self.evaluate(value)?)))
            .collect::<Result<Vec<_>>>()?;
        self.variables.extend(values);
        Ok(pairs.concat())
    }

    fn run(&self, run: &RunInstruction) -> Result<String> {
        let [] = self.flags(&run.options, [])?;
        let (Command::Shell(first), Some(last)) = (&run.arguments, run.here_docs.last()) else {
            return self.script(&run.arguments);
        };
        let command = first.value.trim();
        if command.starts_with("<<") && !command.contains(char::is_whitespace) {
            ensure!(
                !last.value.starts_with("#!"),
                "a here-document with #! is not supported; name the program before <<"
            );
            return self.in_shell(last.value.to_string());
        }
        // The shell reads it itself, up to its closing line.
        let closing = self.text[last.span.end..].lines().next().unwrap_or_default();
        self.in_shell(format!("{command}\n{}{closing}\n", &self.text[last.span.clone()]))
    }

    fn sources(&self, sources: &[Source]) -> Result<Vec<String>> {
        let path = |source: &Source| match source {
            Source::Path(path) => self.evaluate(&self.word(path)?),
            _ => bail!("a here-document is not supported here; use RUN with cat"),
        };
        sources.iter().map(path).collect()
    }

    fn copy(&self, options: &[Flag], destination: &UnescapedString) -> Result<Vec<String>> {
        // `--link` only changes how Docker caches.
        let [owner, mode, _] = self.flags(options, ["chown", "chmod", "link"])?;
        Ok(vec![
            self.word(destination)?,
            if owner.is_empty() { "0:0".into() } else { owner },
            self.evaluate(&mode)?,
        ])
    }

    /// The values of these, or empty texts. Any other flag is refused.
    fn flags<const N: usize>(&self, flags: &[Flag], known: [&str; N]) -> Result<[String; N]> {
        let mut values = known.map(|_| String::new());
        for Flag { name, value, .. } in flags {
            let index = known
                .iter()
                .position(|known| *known == name.value)
                .with_context(|| format!("--{} is not supported", name.value))?;
            values[index] =
                value.as_ref().map(|value| self.word(value)).transpose()?.unwrap_or_default();
        }
        Ok(values)
    }

    fn script(&self, command: &Command) -> Result<String> {
        match command {
            Command::Shell(text) => self.in_shell(join_lines(text.value, self.escape)),
            _ => exec(&self.argv(command)),
        }
    }

    fn in_shell(&self, script: String) -> Result<String> {
        self.shell.clone().map_or(Ok(script.clone()), |shell| exec(&[shell, vec![script]].concat()))
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.value.iter().map(|word| word.value.to_string()).collect(),
            Command::Shell(text) => {
                vec!["/bin/sh".into(), "-c".into(), join_lines(text.value, self.escape)]
            }
            _ => Vec::new(),
        }
    }

    fn word(&self, text: &UnescapedString) -> Result<String> {
        Ok(words(&text.value, self.escape, false)?.concat())
    }

    fn evaluate(&self, word: &str) -> Result<String> {
        Ok(expand(word, &|name| self.variables.get(name).cloned())?)
    }
}

fn keyword<'a>(instruction: &'a Instruction) -> Result<&'a Keyword> {
    Ok(match instruction {
        Instruction::Add(it) => &it.add,
        Instruction::Arg(it) => &it.arg,
        Instruction::Cmd(it) => &it.cmd,
        Instruction::Copy(it) => &it.copy,
        Instruction::Entrypoint(it) => &it.entrypoint,
        Instruction::Env(it) => &it.env,
        Instruction::Expose(it) => &it.expose,
        Instruction::From(it) => &it.from,
        Instruction::Healthcheck(it) => &it.healthcheck,
        Instruction::Label(it) => &it.label,
        Instruction::Maintainer(it) => &it.maintainer,
        Instruction::Onbuild(it) => &it.onbuild,
        Instruction::Run(it) => &it.run,
        Instruction::Shell(it) => &it.shell,
        Instruction::Stopsignal(it) => &it.stopsignal,
        Instruction::User(it) => &it.user,
        Instruction::Volume(it) => &it.volume,
        Instruction::Workdir(it) => &it.workdir,
        other => bail!("{other:?} is not supported"),
    })
}

/// Docker defines these before the first line.
fn platform_arguments() -> BTreeMap<String, String> {
    let facts = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
    let of = |side| facts.map(|(name, value)| (format!("{side}{name}"), value.to_owned()));
    ["TARGET", "BUILD"].into_iter().flat_map(of).collect()
}

fn exec(argv: &[String]) -> Result<String> {
    Ok(format!("exec {}", shlex::try_join(argv.iter().map(String::as_str))?))
}

#[cfg(test)]
mod tests;

//! Reads Buildah's log. A step's own output is among it, so any line may be forged, and Buildah's
//! next line may follow a step's last on the same line. Only its error comes apart from that.

use std::sync::LazyLock;

use regex::Regex;

use super::markers::MARKER;

/// An image that Buildah has stopped at.
#[derive(Debug, PartialEq, Eq)]
pub struct Missing {
    pub name: String,
    /// Whether a FROM names it, and not a `--from` or a mount.
    pub starts_stage: bool,
}

#[derive(Debug, Default)]
pub struct Output {
    /// The last instruction, with a FROM's variables expanded.
    step: String,
    steps: usize,
    cached_steps: usize,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("it is valid")
}

static STEP: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\[\d+/\d+\] )?STEP \d+(?:/\d+)?: "));
static FROM: LazyLock<Regex> = LazyLock::new(|| pattern(r"^FROM (?:--\S+ )*(\S+)"));
static NO_SOURCE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:COPY --|ADD --|\S+ )from=(\S+): no stage or image found with that name$")
});
/// The ids of images, which mean nothing outside the guest, and a dump of an unknown instruction.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:--> [0-9a-f]{12}|(?:\[\d+/\d+\] )?COMMIT|^time=.*imagebuilder\.Step.*)$")
});

impl Output {
    /// Takes a line, and passes on what the build's log should have.
    pub fn take(&mut self, line: &str, show: impl Fn(&str)) {
        let is_shown = |step: &str| !step.starts_with(MARKER);
        if line.starts_with("--> Using cache ") {
            self.cached_steps += 1;
            return if is_shown(&self.step) {
                show("CACHED")
            };
        }
        let step = STEP.find_iter(line).last();
        let own = &line[..step.map_or(line.len(), |it| it.start())];
        let own = NOISE.replace(own, "");
        if !own.is_empty() {
            show(&own);
        }
        if let Some(step) = step {
            self.step = line[step.end()..].into();
            self.steps += usize::from(!FROM.is_match(&self.step));
            if is_shown(&self.step) {
                show(&format!("STEP {}", self.step));
            }
        }
    }

    /// Whether its cache has gained anything. A failed build's last step has not.
    pub fn has_run_steps(&self, has_failed: bool) -> bool {
        let unfinished = usize::from(has_failed && !FROM.is_match(&self.step));
        self.steps > self.cached_steps + unfinished
    }

    pub fn missing(&self, error: &str) -> Option<Missing> {
        let starts_stage = error.starts_with("creating build container: ");
        let found =
            if starts_stage { FROM.captures(&self.step) } else { NO_SOURCE.captures(error) };
        Some(Missing { name: found?[1].into(), starts_stage })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn read(text: &str) -> (Output, Vec<String>) {
        let (mut output, shown) = (Output::default(), RefCell::new(Vec::new()));
        text.lines()
            .for_each(|line| output.take(line, |line| shown.borrow_mut().push(line.into())));
        (output, shown.into_inner())
    }

    #[test]
    fn only_buildahs_error_can_ask_for_an_image() {
        let (output, shown) =
            read("STEP 2/2: RUN x\nhi[2/2] STEP 1/3: FROM --platform=linux/amd64 a:1 AS b");
        assert_eq!(shown[..2], ["STEP RUN x", "hi"]);
        assert_eq!(output.missing("building at STEP \"RUN x\": exit status 1"), None);
        for (error, name, starts_stage) in [
            ("creating build container: no", "a:1", true),
            ("COPY --from=b: no stage or image found with that name", "b", false),
            ("from=c,target=/a from=c: no stage or image found with that name", "c", false),
        ] {
            assert_eq!(output.missing(error), Some(Missing { name: name.into(), starts_stage }));
        }
    }

    #[test]
    fn steps_from_the_cache_have_not_run() {
        let cached = "STEP 1/3: FROM a\nSTEP 2/3: RUN b\n--> Using cache 12\nSTEP 3/3: RUN c";
        assert_eq!(
            [false, true].map(|has_failed| read(cached).0.has_run_steps(has_failed)),
            [true, false]
        );
    }
}

//! Puts steps, changed files and searches into words, for people and for models.

use sandboxd_api::{Change, FileChange, Step, StepKind};
use sandboxd_client::{Bisection, Outcome};

use crate::print::inert;

/// On one line, with at most so many characters of its description.
pub fn action(step: &Step, length: usize) -> String {
    let verb = match step.kind {
        StepKind::Start => "start",
        StepKind::Command => "run",
        StepKind::Code => "cell",
        StepKind::Write => "write",
        StepKind::Move => "move",
        StepKind::Remove => "remove",
        StepKind::Mkdir => "mkdir",
        StepKind::Rollback => "roll back",
    };
    let words = step.description.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("{verb} {}", words.chars().take(length).collect::<String>()).trim_end().into()
}

pub fn notes(step: &Step) -> String {
    let notes = [
        step.exit_code.filter(|&code| code != 0).map(|code| format!("exit code {code}")),
        step.undone.then(|| "undone".into()),
        (!step.has_checkpoint).then(|| "no checkpoint".into()),
        (step.has_checkpoint && !step.memory).then(|| "files only".into()),
        step.error.clone(),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

pub fn change_line(change: &FileChange) -> String {
    let letter = match change.change {
        Change::Added => 'A',
        Change::Modified => 'M',
        Change::Removed => 'D',
    };
    format!("{letter} {}", inert(&change.path))
}

pub fn ending(outcome: &Outcome) -> String {
    outcome.code.map_or("timed out".into(), |code| format!("exit code {code}"))
}

pub fn verdict(found: Option<&Bisection>) -> String {
    let Some(Bisection { last_good, first_bad, outcome }) = found else {
        return "The command passes after the last step.".into();
    };
    format!(
        "The command passes after step {}, and fails after step {}: {}\n{}",
        last_good.number,
        first_bad.number,
        action(first_bad, 200),
        outcome.output
    )
}

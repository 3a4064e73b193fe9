//! How a guest says that it has shut itself down: by the line that Linux then writes to its
//! console. A container has no kernel of its own, so its supervisor writes that line.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    Reboot,
    PowerOff,
    /// The CPUs have stopped, and the VMM runs on.
    Halt,
}

impl Shutdown {
    const ALL: [Self; 3] = [Self::Reboot, Self::PowerOff, Self::Halt];

    pub fn console_line(self) -> &'static str {
        match self {
            Self::Reboot => "reboot: Restarting system",
            Self::PowerOff => "reboot: Power down",
            Self::Halt => "reboot: System halted",
        }
    }

    /// From the end of what a console has.
    pub fn on_console(text: &str) -> Option<Self> {
        // systemd and `reboot -f` may pass an argument, which the kernel repeats.
        let text = text.rsplit_once(" with command '").map_or(text, |(start, _)| start);
        Self::ALL.into_iter().find(|it| text.trim_end().ends_with(it.console_line()))
    }

    /// How a container's agent exits. The number for a reboot is the one that systemd uses.
    pub fn exit_status(self) -> i32 {
        if self == Self::Reboot { 133 } else { 0 }
    }

    pub fn of_exit_status(status: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.exit_status() == status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_line_of_a_console_counts() {
        for (text, shutdown) in [
            ("[ 9.1] reboot: Restarting system\r\n", Some(Shutdown::Reboot)),
            ("[ 9.1] reboot: Restarting system with command 'now'", Some(Shutdown::Reboot)),
            ("reboot: Restarting system [ 9.1] reboot: Power down", Some(Shutdown::PowerOff)),
            ("reboot: System halted [ 9.1] Kernel panic - not syncing", None),
            ("", None),
        ] {
            assert_eq!(Shutdown::on_console(text), shutdown, "{text}");
        }
    }
}

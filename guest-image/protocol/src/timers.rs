//! Reads the kernel's pending high-resolution timers from `/proc/timer_list`, the guest's or the
//! host's.

use std::io;
use std::time::Duration;

/// How often the agent samples the guest's metrics.
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// The agent samples this long after each multiple of the interval on the monotonic clock. The odd
/// time tells its timer from all others, and that one is no reason to wake a guest.
pub const SAMPLE_OFFSET: Duration = Duration::from_nanos(1);

/// The function of a timer that ends a thread's wait, as in `nanosleep`, `poll` or `futex`.
const THREAD_WAKEUP: &str = "hrtimer_wakeup";
const TIMERFD: &str = "timerfd_tmrproc";
/// The functions of the other timers that processes can set. The rest are the kernel's own.
const OTHER_USER_TIMERS: [&str; 7] = [
    "alarmtimer_fired",
    "io_cqring_min_timer_wakeup",
    "io_cqring_timer_wakeup",
    "io_link_timeout_fn",
    "io_timeout_fn",
    "it_real_fn",
    "posix_timer_fn",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timer {
    /// A hash of its address, and when it expires on its own clock. Both stay until it is set anew.
    pub id: (String, u64),
    /// Zero if it is overdue.
    pub left: Duration,
    function: String,
}

impl Timer {
    /// Most timers are listed several times. The kernel skips one if an earlier one ends while it
    /// writes the list, so that is read more than once.
    pub fn list() -> io::Result<Vec<Self>> {
        let read = |_| std::fs::read_to_string("/proc/timer_list");
        (0..3).map(read).collect::<io::Result<String>>().map(|text| Self::parse(&text))
    }

    pub fn ends_a_wait(&self) -> bool {
        self.function == THREAD_WAKEUP
    }

    /// Whether a process waits for it, other than the agent for its next sample.
    pub fn is_awaited(&self) -> bool {
        match self.function.as_str() {
            THREAD_WAKEUP => true,
            TIMERFD => {
                u128::from(self.id.1) % SAMPLE_INTERVAL.as_nanos() != SAMPLE_OFFSET.as_nanos()
            }
            other => OTHER_USER_TIMERS.contains(&other),
        }
    }

    /// Each timer has two lines, as in the test below.
    fn parse(text: &str) -> Vec<Self> {
        let timer = |(first, second): (&str, &str)| {
            let (address, rest) = first.split_once('<')?.1.split_once(">, ")?;
            let (expires, rest_of_second) =
                second.strip_prefix(" # expires at ")?.split_once('-')?;
            let left: i64 = rest_of_second.split_once("[in ")?.1.split(' ').next()?.parse().ok()?;
            Some(Self {
                id: (address.into(), expires.parse().ok()?),
                left: Duration::from_nanos(left.try_into().unwrap_or(0)),
                function: rest.split([',', ' ']).next()?.into(),
            })
        };
        text.lines().zip(text.lines().skip(1)).filter_map(timer).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_timers_of_users_processes_are_awaited() {
        let text = "\
active timers:
 #0: <00000000f9c74d27>, tick_nohz_handler, S:01
 # expires at 9000000000-9000000000 nsecs [in -20 to -20 nsecs]
 #1: <000000006fb52c67>, timerfd_tmrproc, S:01
 # expires at 10000000001-10000000001 nsecs [in 999999981 to 999999981 nsecs]
 #2: <0000000044ade316>, timerfd_tmrproc, S:01
 # expires at 11000000020-11000000020 nsecs [in 2000000000 to 2000000000 nsecs]
 #3: <00000000e68d3c95>, hrtimer_wakeup, S:01
 # expires at 29000000020-29000050020 nsecs [in 20000000000 to 20000050000 nsecs]
 clock 1:
";
        let timers = Timer::parse(text);
        assert_eq!((timers.len(), timers[0].left), (4, Duration::ZERO));
        let awaited = timers.iter().filter(|timer| timer.is_awaited());
        assert_eq!(awaited.map(|timer| timer.left.as_secs()).collect::<Vec<_>>(), [2, 20]);
    }
}

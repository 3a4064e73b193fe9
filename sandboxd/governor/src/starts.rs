//! The starts that have asked for memory.

use std::sync::{Arc, Weak};
use std::time::Instant;

use sandboxd_store::TeamId;
use tokio::sync::SetOnce;

#[derive(Debug)]
pub struct Start {
    pub team: TeamId,
    pub need: i64,
    pub since: Instant,
    pub granted: SetOnce<()>,
}

/// Memory that is set aside for a start, until this is dropped.
#[derive(Debug)]
pub struct Room(pub(crate) Arc<Start>);

#[derive(Debug, Default)]
pub struct Starts {
    list: Vec<Weak<Start>>,
    /// What may be granted before the governor's thread has looked again.
    pub spare: i64,
}

impl Starts {
    /// The room is granted at once if memory is plentiful.
    pub fn ask(&mut self, team: &TeamId, bytes: u64) -> Room {
        let (team, need, since) = (team.clone(), bytes.cast_signed(), Instant::now());
        let granted = SetOnce::new_with((need <= self.spare).then_some(()));
        self.spare -= need;
        let start = Arc::new(Start { team, need, since, granted });
        self.list.push(Arc::downgrade(&start));
        Room(start)
    }

    pub fn under_way(&mut self) -> Vec<Arc<Start>> {
        self.list.retain(|start| start.strong_count() > 0);
        self.list.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Room {
    pub fn is_granted(&self) -> bool {
        self.0.granted.initialized()
    }
}

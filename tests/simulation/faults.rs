//! What befalls a running broker and its machine.

use crate::sim::{Event, MS, Sim, trace};
use crate::world::World;

const HOUR_MS: u64 = 3_600_000;
const YEAR_MS: u64 = 365 * 24 * HOUR_MS;

/// Causes one, and has the next follow.
pub fn strike(world: &mut World) {
    let sim = world.sim.clone();
    if sim.is_calm.get() {
        return;
    }
    sim.schedule(sim.now() + sim.scale(400 * MS), Event::Fault);
    let until = sim.now() + sim.scale(1500 * MS);
    match sim.number(0..=21) {
        0..8 => world.process().stall_something(until),
        8 => {
            let process = world.process();
            let index = sim.index(0..process.pipes().count() + 1);
            process.pipes().nth(index).into_iter().for_each(|pipe| pipe.stall(&sim, until));
        }
        9..12 => {
            let ms = if sim.percent(5) { HOUR_MS } else { sim.number(1..=1500) };
            trace!(sim, "the clock jumps by {ms} ms");
            sim.set_clock(sim.clock_ms() + ms);
            world.process().wake_all();
            // It is the clients' time too.
            world.process().pipes().for_each(|pipe| pipe.beat(&sim));
        }
        12..15 if sim.plan.fills_disk => {
            fill_disk(world, sim.scale(2 * sim.plan.disk_floor_bytes) - 1);
        }
        15 if sim.plan.fills_disk => {
            trace!(sim, "the disk begins to fail");
            sim.history.borrow_mut().disk_has_failed = true;
            world.disk.flaky_percent = sim.pick(&[5, 50, 100]);
        }
        16.. => world.disk.mend(),
        _ => {}
    }
}

pub fn fill_disk(world: &mut World, free_bytes: u64) {
    trace!(world.sim, "the disk fills up to {free_bytes} bytes");
    world.sim.history.borrow_mut().disk_has_failed = true;
    world.disk.leave_free(Some(free_bytes));
}

/// A broker reads the time of day when it starts, and follows the monotonic clock from there. So
/// it is between two lives that it meets a clock which has been set.
pub fn set_clock(sim: &Sim) {
    let ms = sim.pick(&[sim.number(0..=300), sim.number(0..=3000), HOUR_MS, YEAR_MS]);
    let at_ms = if sim.percent(70) { sim.clock_ms() - ms } else { sim.clock_ms() + ms };
    trace!(sim, "the clock is set from {} to {at_ms}", sim.clock_ms());
    sim.set_clock(at_ms);
}

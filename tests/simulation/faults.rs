//! What befalls a running broker and its machine.

use crate::sim::{Event, MS, trace};
use crate::world::World;

/// Causes one, and has the next follow.
pub fn strike(world: &mut World) {
    let sim = world.sim.clone();
    if sim.is_calm.get() {
        return;
    }
    sim.schedule(sim.now() + sim.scale(400 * MS), Event::Fault);
    let until = sim.now() + sim.scale(1500 * MS);
    match sim.number(0..=23) {
        0..8 => world.process().stall_something(until),
        8 => {
            let process = world.process();
            let index = sim.index(0..process.pipes().count() + 1);
            process.pipes().nth(index).into_iter().for_each(|pipe| pipe.stall(&sim, until));
        }
        9..12 => {
            sim.suspend();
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
        16..22 => world.disk.mend(),
        22.. => sim.step_clock(),
        _ => {}
    }
}

pub fn fill_disk(world: &mut World, free_bytes: u64) {
    trace!(world.sim, "the disk fills up to {free_bytes} bytes");
    world.sim.history.borrow_mut().disk_has_failed = true;
    world.disk.leave_free(Some(free_bytes));
}

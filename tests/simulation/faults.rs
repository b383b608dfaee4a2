//! The faults that are injected into a running broker and its machine.

use crate::machine::Machine;
use crate::sim::{Event, MS, trace};

/// Injects one fault, and schedules the next.
pub fn inject(machine: &mut Machine) {
    let sim = machine.sim.clone();
    if sim.is_fault_free.get() {
        return;
    }
    sim.schedule(sim.now() + sim.log_uniform(400 * MS), Event::Fault);
    let until = sim.now() + sim.log_uniform(1500 * MS);
    match sim.number(0..=23) {
        0..8 => machine.process().stall_something(until),
        8 => {
            let process = machine.process();
            let index = sim.index(0..process.sockets().count() + 1);
            process.sockets().nth(index).into_iter().for_each(|socket| socket.stall(&sim, until));
        }
        9..12 => {
            sim.suspend();
            machine.process().wake_all();
            // The clients have lived through the pause too, and have sent heartbeats.
            machine.process().sockets().for_each(|socket| socket.send_heartbeat(&sim));
        }
        12..15 if sim.plan.fills_disk => {
            if sim.percent(20) {
                machine.disk.lose_reserve();
            }
            fill_disk(machine, sim.log_uniform(2 * sim.plan.disk_floor_bytes) - 1);
        }
        15 if sim.plan.fills_disk => {
            trace!(sim, "the disk begins to fail");
            sim.history.borrow_mut().disk_has_failed = true;
            machine.disk.flaky_percent = sim.pick(&[5, 50, 100]);
        }
        16..22 => machine.disk.clear_faults(),
        22.. => sim.step_clock(),
        _ => {}
    }
}

pub fn fill_disk(machine: &mut Machine, free_bytes: u64) {
    trace!(machine.sim, "the disk fills up to {free_bytes} bytes");
    machine.sim.history.borrow_mut().disk_has_failed = true;
    machine.disk.leave_free(Some(free_bytes));
}

"""Table 1 of "Beyond Pattern Recognition: Probing Mental Representations of LMs"."""

ACCURACY = {  # Percent right at depths 1 to 6.
  ("Llama 3.2 3B", "cot"): (94, 93, 91, 81, 70, 64),
  ("Llama 3.2 3B", "text_mm"): (48, 23, 13, 8, 7, 5),
  ("Llama 3.3 70B", "cot"): (96, 95, 97, 97, 93, 91),
  ("Llama 3.3 70B", "text_mm"): (75, 59, 46, 42, 30, 27),
  ("R1-Distill-Qwen 32B", "cot"): (98, 99, 100, 99, 99, 99),
  ("R1-Distill-Qwen 32B", "text_mm"): (90, 83, 73, 67, 64, 62),
  ("R1-Distill-Llama 70B", "cot"): (92, 95, 98, 99, 100, 100),
  ("R1-Distill-Llama 70B", "text_mm"): (99, 99, 98, 97, 98, 97),
  ("Llama 3.2 Vision 11B", "cot"): (90, 96, 96, 96, 95, 94),
  ("Llama 3.2 Vision 11B", "text_mm"): (22, 10, 6, 3, 2, 2),
  ("Llama 3.2 Vision 11B", "vis_mm"): (95, 92, 86, 84, 84, 79),
  ("Llama 3.2 Vision 90B", "cot"): (99, 99, 99, 99, 99, 99),
  ("Llama 3.2 Vision 90B", "text_mm"): (72, 57, 42, 32, 26, 20),
  ("Llama 3.2 Vision 90B", "vis_mm"): (85, 73, 66, 63, 48, 45),
}
